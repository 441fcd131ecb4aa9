"""Write a ``Result`` to its output directory."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import pandas as pd

from ehrlab import storage
from ehrlab.core import atomic_io
from ehrlab.core.csv_export import encode_csv
from ehrlab.core.hashing import VERSIONS
from ehrlab.core.migration import FORMAT
from ehrlab.core.table_schema import COEFFICIENTS
from ehrlab.report.html_report import render_report_html
from ehrlab.results import external_validation, schemas
from ehrlab.results.manifest import MANIFEST_FILE, STUDY_FILE, Manifest, compute_hash, extract_settings
from ehrlab.results.model_updates import UPDATE_TABLES
from ehrlab.results.result import TABLES, Result

_REQUIRED_CSV_TABLES = (schemas.PREDICTIONS, schemas.METRICS, schemas.FEATURES, schemas.MASKING)
_OPTIONAL_CSV_TABLES = (
    schemas.COMPARATOR_PREDICTIONS,
    schemas.COMPARATOR_METRICS,
    schemas.DIFFERENCES,
    schemas.SUBSET_METRICS,
    schemas.POPULATION_SUMMARY,
    schemas.POPULATION_CURVES,
    schemas.CENTERS,
    schemas.POOLED_CENTERS,
    schemas.TIME_METRICS,
    schemas.DELAY_METRICS,
    COEFFICIENTS,
    *UPDATE_TABLES,
)
MODELS_DIRECTORY_NAME = "models"
FIXED_FILES = (
    *(f"{name}.csv" for name in (*_REQUIRED_CSV_TABLES, *_OPTIONAL_CSV_TABLES)),
    *(f"tables/{name}.parquet" for name in TABLES),
    *("report.html", STUDY_FILE, MANIFEST_FILE),
)


def get_csv_table(result: Result, name: str) -> pd.DataFrame:
    table = result.details[name] if name in result.details else getattr(result, name)
    if name == COEFFICIENTS:
        return table.drop(columns="part")
    return (
        table.drop(columns="weight", errors="ignore").astype({"outcome": "Int8"})
        if name.endswith(schemas.PREDICTIONS)
        else table
    )


def write_result(
    result: Result,
    output_directory: Path,
    model_names: Mapping[tuple[str, str], str],
    *,
    report: bool,
    write_model: Callable[[Any, IO[bytes]], None] = storage.save,
) -> None:
    """Write all files of ``result``. The manifest is written last, and marks the result as complete.

    ``model_names`` has a file name for each method and split.
    """
    models = {
        method: {split_name: f"{MODELS_DIRECTORY_NAME}/{model_names[method, split_name]}" for split_name in split_names}
        for method, split_names in result.models.items()
    }
    hashes: dict[str, str] = {}

    def write_and_hash(path: str, writer: atomic_io.Writer, file: IO[bytes]) -> None:
        writer(file)
        file.flush()
        # files.publish opens its temporary files for reading too.
        with open(file.fileno(), "rb", closefd=False) as reader:
            hashes[path] = compute_hash(reader)

    def write_manifest(file: IO[bytes]) -> None:
        manifest = Manifest(
            format=FORMAT,
            versions=VERSIONS,
            rules_version=result.rules_version,
            outcome=result.outcome,
            inputs=result.inputs,
            notes=result.notes,
            diagnostics={key: [item.to_json() for item in items] for key, items in result.diagnostics.items()},
            failures=result.failures,
            details=list(result.details),
            models=models,
            settings=extract_settings(result.study.to_toml(relative_to=output_directory)),
            hashes=hashes,
            record=result.record.model_dump(mode="json") if result.record else None,
        )
        file.write(manifest.serialize())

    tables = [
        *_REQUIRED_CSV_TABLES,
        *(name for name in (*_OPTIONAL_CSV_TABLES, *external_validation.EXTERNAL_CSV_TABLES) if name in result.details),
    ]
    hashed_writers: dict[str, atomic_io.Writer] = {
        **{f"details/{name}.parquet": _build_parquet_writer(table) for name, table in result.details.items()},
        **{f"tables/{name}.parquet": _build_parquet_writer(getattr(result, name)) for name in TABLES},
        **{
            file: partial(write_model, result.models[method][split_name])
            for method, split_names in models.items()
            for split_name, file in split_names.items()
        },
    }
    writers: dict[str, atomic_io.Writer] = {
        **{f"{name}.csv": atomic_io.make_bytes_writer(encode_csv(get_csv_table(result, name))) for name in tables},
        **{path: partial(write_and_hash, path, writer) for path, writer in hashed_writers.items()},
        **_build_study_and_report_writers(result, output_directory, report),
        MANIFEST_FILE: write_manifest,
    }
    atomic_io.publish_files(
        output_directory,
        writers,
        obsolete_prefixes=(
            f"{MODELS_DIRECTORY_NAME}/",
            "details/",
            "report.html",
            "coefficients.csv",
            "comparator_",
            "subset_metrics.csv",
            "population_",
            "centers.csv",
            "pooled_centers.csv",
            *(f"{name}.csv" for name in UPDATE_TABLES),
            *external_validation.EXTERNAL_CSV_TABLES,
        ),
    )


def rewrite_study(result: Result, output_directory: Path, *, report: bool = True) -> None:
    """Atomically replace study.toml and report.html in the finished ``output_directory`` of ``result``."""
    atomic_io.adopt_files(output_directory, (STUDY_FILE, "report.html"))
    atomic_io.publish_files(output_directory, _build_study_and_report_writers(result, output_directory, report))


def _build_study_and_report_writers(
    result: Result, output_directory: Path, report: bool
) -> dict[str, atomic_io.Writer]:
    texts = {STUDY_FILE: result.study.to_toml(relative_to=output_directory)}
    if report:
        texts["report.html"] = render_report_html(result)
    return {name: atomic_io.make_bytes_writer(text.encode()) for name, text in texts.items()}


def _build_parquet_writer(table: pd.DataFrame) -> atomic_io.Writer:
    # without checksums, a corrupt byte would be read as another number
    return partial(table.to_parquet, compression="zstd", write_page_checksum=True)
