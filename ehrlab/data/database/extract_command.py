"""The ``ehrlab extract`` command."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ehrlab.core.errors import InputError, format_noun_count
from ehrlab.data.database import connections
lazy from ehrlab.data import sources
lazy from ehrlab.data.database import extraction


def run_extract_command(
    name: str,
    databases_path: Path | None,
    output_directory: Path,
    *,
    patient_table: str | None,
    id_column: str | None,
    tables: Sequence[str],
    inclusions: Sequence[Sequence[str]],
    exclusions: Sequence[Sequence[str]],
) -> Iterator[str]:
    """Extract from the database ``name``, and yield the lines of the report.

    Each of ``inclusions`` and ``exclusions`` is a table's name, optionally followed by a condition.
    """
    if (path := connections.get_databases_path(databases_path)) is None:
        raise InputError(
            f"Name the file that lists your databases, with --databases or {connections.DATABASES_VARIABLE}."
        )
    database = connections.find_database(connections.load_databases(path), name)
    if any(len(arguments) > 2 for arguments in (*inclusions, *exclusions)):
        raise InputError('--with and --without take a table and one condition. Put the condition in quotes: "a > 1".')
    criteria = tuple(
        extraction.Criterion(arguments[0], "".join(arguments[1:]), is_exclusion)
        for is_exclusion, entries in ((False, inclusions), (True, exclusions))
        for arguments in entries
    )

    def print_progress(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r{text:<79.79}\r", end="", file=sys.stderr, flush=True)

    try:
        extract = extraction.extract_tables(
            database,
            extraction.ExtractRequest(patient_table, id_column, tuple(tables), criteria),
            output_directory,
            lambda table: print_progress(f"{table.file_name}: {table.row_count:,} rows"),
        )
    finally:
        print_progress("")
    yield extract.origin
    for table in extract.tables:
        remark = (
            f' (patient id "{table.id_column}")' if table.id_column else " (the whole table, which has no patient id)"
        )
        remark = "" if patient_table is None else remark
        yield f"  {table.file_name}: {format_noun_count(table.row_count, 'row')}{remark}"
    is_export = sources.detect_export_format(output_directory)
    patients_path = output_directory if is_export else output_directory / extract.tables[0].file_name
    yield f'Wrote the extract in {output_directory}. In a study file, set patients = "{patients_path.as_posix()}".'
