"""Add an extract of a database to a project, as files. The project keeps no reference to the database."""

from collections.abc import Callable

from ehrlab.dashboard.workspace import file_store, table_steps, uploads
from ehrlab.dashboard.workspace.projects import Project
from ehrlab.data import schema_inference, sources
from ehrlab.data.database.connections import Database
from ehrlab.data.database.extraction import ExtractedTable, ExtractRequest, extract_tables, is_extracted_patient_data
from ehrlab.data.readers.dispatch import TableReader


def add_extract(
    project: Project,
    database: Database,
    request: ExtractRequest,
    reader: TableReader,
    progress: Callable[[ExtractedTable], object] = lambda _: None,
) -> None:
    """Make the extract of ``request`` the project's cohort. The project changes only once every table has arrived."""
    with file_store.stage_files(project, {}) as staging_directory:
        directory = staging_directory / file_store.sanitize_file_name(f"{database.name} extract")
        patients, *other_tables = extract_tables(database, request, directory, progress).tables
        if sources.detect_export_format(directory):
            uploads.add_export_directory(project, directory)
            export_names = sources.list_export_files(directory)
            other_tables = [table for table in other_tables if table.file_name not in export_names]
        else:
            uploads.add_patients(project, patients.file_name, directory / patients.file_name, reader)
            project.set(("data", "id"), patients.id_column)
        other_tables = [table for table in other_tables if table.row_count]
        _remove_obsolete_events(project, {table.file_name for table in other_tables})
        for table in other_tables:
            name, path = table.file_name, directory / table.file_name
            if table.id_column or schema_inference.is_code_dictionary(reader(path), patients.id_column):
                uploads.add_events(project, name, path, reader)
                for index in _find_event_indices(project, name) if table.id_column else ():
                    project.set(("data", "events", index, "id"), table.id_column)
            else:
                table_steps.add_joined_file(project, name, path, reader)


def _remove_obsolete_events(project: Project, replaced_names: set[str]) -> None:
    """Remove the other event files of an earlier extract, which hold the records of another selection of patients."""
    for index, entry in reversed(list(enumerate(project.get("data", "events") or []))):
        if entry["file"] not in replaced_names and is_extracted_patient_data(project.uploads_directory / entry["file"]):
            uploads.remove_events(project, index)


def _find_event_indices(project: Project, name: str) -> list[int]:
    return [index for index, entry in enumerate(project.get("data", "events") or []) if entry["file"] == name]
