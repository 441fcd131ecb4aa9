"""The ``Result`` of a run: held-out predictions and everything computed from them. Reading it never refits a model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
lazy import shap

from ehrlab.core import atomic_io
from ehrlab.core.arrays import Floats
from ehrlab.core.diagnostics import Diagnostic
from ehrlab.core.errors import InputError
from ehrlab.core.table_schema import validate_tables
from ehrlab.core.version import __version__
from ehrlab.methods.base import FitOutline
from ehrlab.results import schemas
from ehrlab.results.format_1 import check_study_file
from ehrlab.results.manifest import MANIFEST_FILE, STUDY_FILE, Manifest, build_damage_error
from ehrlab.results.run_record import RunRecord
from ehrlab.results.stored_tables import StoredTables
from ehrlab.study import Study

RULES_VERSION = 2  # incremented when a release changes a default that can change a result
TABLES: tuple[str, ...] = schemas.ATTRIBUTE_TABLES


@dataclass(frozen=True)
class Result:
    """The tables, diagnostics and fitted models of a run. Create one with ``ehrlab.run`` or ``Result.load``."""

    study: Study  # as it ran, with every decision about reading its files
    outcome: str  # a description for display
    # ``ehrlab.results.schemas`` declares the columns of these tables.
    predictions: pd.DataFrame
    metrics: pd.DataFrame
    masking: pd.DataFrame
    features: pd.DataFrame
    variables: pd.DataFrame
    shap: pd.DataFrame
    explained: pd.DataFrame
    survival: pd.DataFrame
    flow: pd.DataFrame
    details: Mapping[str, pd.DataFrame]  # further tables, keyed by the name of their TableSchema
    diagnostics: dict[str, list[Diagnostic]]  # by method; those under "" are about the data
    failures: dict[str, str]  # why a method has no results
    inputs: dict[str, str]  # each data file's SHA-256
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by method, then "final" or "0-3"
    version: str = __version__  # of the ehrlab that ran it
    rules_version: int = RULES_VERSION  # of the defaults that it ran under
    record: RunRecord | None = None  # of what was analysed and fitted; None in format 1
    # Cache of each method's row indices, keyed by ``id(table)``. Grouping millions of rows is slow.
    _row_index_cache: dict[int, tuple[pd.DataFrame, Any]] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        estimators = {key: fit.estimator for key, fit in self.record.fits.items()} if self.record else {}
        fits = {
            key: FitOutline(
                len(self.survival) > 0,
                frozenset(diagnostic.code for diagnostic in self.diagnostics.get(key, ())),
                estimators.get(key),
            )
            for key in self.methods
        }
        object.__setattr__(self, "study", self.study.attach_fits(fits))

    @property
    def methods(self) -> list[str]:
        """The labels of the methods that finished, or of the existing scores if the study has no method."""
        return [method.key for method in self.study.primary_methods if method.key not in self.failures]

    @property
    def notes(self) -> dict[str, list[str]]:
        """The diagnostics' messages."""
        return {method: list(map(str, diagnostics)) for method, diagnostics in self.diagnostics.items()}

    @property
    def compared_methods(self) -> list[str]:
        """The labels of the finished methods, followed by the plain baseline and the existing scores."""
        return self.table(schemas.METRICS)["method"].unique().tolist()

    @property
    def methods_with_risks(self) -> list[str]:
        """The labels in ``compared_methods`` that predict risks, and not only scores."""
        metrics = self.table(schemas.METRICS)
        return metrics["method"][metrics["metric"] == "brier"].tolist()

    @property
    def has_records(self) -> bool:
        return bool((self.flow["unit"] == "records").any())

    def table(self, name: str) -> pd.DataFrame:
        """Return a table by name, including the comparators' rows, which the attributes and the CSV files omit.

        Parameters
        ----------
        name
            An attribute such as "metrics", or a key of ``details``.

        Returns
        -------
        pandas.DataFrame
        """
        if name in self.details:
            return self.details[name]
        rows, comparator_rows = getattr(self, name), self._get_comparator_rows(name)
        return rows if comparator_rows is None else pd.concat([rows, comparator_rows], ignore_index=True)

    def _get_comparator_rows(self, name: str) -> pd.DataFrame | None:
        schema = schemas.COMPARATOR_TABLES.get(name)
        return None if schema is None else self.details.get(schema)

    def get_method_rows(self, table: str, method: str) -> pd.DataFrame:
        """Return the rows of the table named ``table`` for one method or comparator, without the column ``method``."""
        if method not in self.methods and (comparator_rows := self._get_comparator_rows(table)) is not None:
            rows = comparator_rows
        else:
            rows = self.details[table] if table in self.details else getattr(self, table)
        if self._row_index_cache.get(id(rows), (None,))[0] is not rows:
            self._row_index_cache[id(rows)] = rows, _index_rows_by_method(rows)
        return rows.iloc[self._row_index_cache[id(rows)][1].get(method, [])].drop(columns="method")

    def get_first_repeat(self, method: str) -> pd.DataFrame:
        """Return one method's held-out predictions in the first repeat, as ``get_method_rows`` does."""
        rows = self.get_method_rows(schemas.PREDICTIONS, method)
        return rows[rows["repeat"] == 0] if rows["repeat"].any() else rows

    def get_masked_predictions(self, masks: pd.DataFrame, scale: str) -> Floats:
        """Return the first repeat's scores or risks (``scale``), with a row for each of one method's ``masks``."""
        name, columns = masks["table"].iloc[0], [f"{scale} {index}" for index in masks["column"]]
        if isinstance(self.details, StoredTables):
            return np.array(self.details.read_columns(name, columns))
        return self.details[name][columns].to_numpy().T

    def validate_tables(self) -> None:
        """Raise ``ValueError`` if a table is undeclared or its columns differ from its ``TableSchema``."""
        validate_tables({**{name: getattr(self, name) for name in TABLES}, **self.details})

    def split_comparator_rows(self) -> Self:
        """Return a copy with the comparators' rows moved from the attribute tables to ``details``."""
        method_tables: dict[str, Any] = {}
        comparator_tables: dict[str, pd.DataFrame] = {}
        for name in TABLES:
            rows = getattr(self, name)
            if "method" in rows and not (method_mask := rows["method"].isin(self.methods)).all():
                method_tables[name], comparator_tables[schemas.COMPARATOR_TABLES[name]] = (
                    rows[mask].reset_index(drop=True) for mask in (method_mask, ~method_mask)
                )
        return replace(self, details={**self.details, **comparator_tables}, **method_tables)

    def replace_report_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy whose study has the [report] section ``settings``."""
        # validated through Study, which raises InputError
        report = Study.from_settings({"data": {"patients": "-"}, "report": settings}).report
        return replace(self, study=self.study.model_copy(update={"report": report}))

    def to_shap(self, method: str) -> Any:
        """Convert a method's SHAP values for the plots of the shap library.

        Parameters
        ----------
        method
            The method's label.

        Returns
        -------
        shap.Explanation
            One row for each explained patient.
        """
        wide = self.get_method_rows(schemas.SHAP, method).pivot(index="patient_id", columns="feature")
        base = self.get_method_rows(schemas.EXPLAINED, method).set_index("patient_id")["base"][wide.index]
        values, names = wide["shap"].fillna(0), list(wide["shap"].columns)
        return shap.Explanation(values.to_numpy(), base.to_numpy(), wide["value"].to_numpy(), feature_names=names)

    @classmethod
    def load(
        cls, result_directory: str | os.PathLike[str], *, models: bool = False, defer_details: bool = False
    ) -> Self:
        """Load a result that ``ehrlab run`` wrote.

        Parameters
        ----------
        result_directory
            The run's output directory.
        models
            Whether to load the fitted models, which are large.
        defer_details
            Whether to read each table of ``details`` on first access. No other run may then write to the directory.

        Returns
        -------
        Result

        Raises
        ------
        InputError
            If a file that is read differs from what the run wrote. In study.toml, only ``[[decisions]]``, ``[report]``,
            the formatting and the directories of data files may differ.
        """
        directory = Path(result_directory)
        with _detect_replacement(directory):
            manifest, study = Manifest.load(directory), Study.load(directory / STUDY_FILE)
            tables = StoredTables(directory / "tables", TABLES, manifest)
            details = StoredTables(directory / "details", manifest.details, manifest)
            diagnostics = {key: list(map(Diagnostic.from_json, items)) for key, items in manifest.diagnostics.items()}
            if manifest.settings is not None:
                manifest.verify_settings(directory, study)
            elif warnings := check_study_file(directory, manifest, study, tables[schemas.METRICS]["method"]):
                diagnostics.setdefault("", []).extend(warnings)
            fitted_models = {
                method: {split_name: _read_model(directory, manifest, path) for split_name, path in paths.items()}
                for method, paths in (manifest.models.items() if models else ())
            }
            return cls(
                study,
                manifest.outcome,
                **tables,
                details=details if defer_details else dict(details),
                diagnostics=diagnostics,
                failures=manifest.failures,
                inputs=manifest.inputs,
                models=fitted_models,
                version=manifest.versions["ehrlab"],
                rules_version=manifest.rules_version,
                record=None if manifest.record is None else RunRecord.model_validate(manifest.record),
            )


def _index_rows_by_method(rows: pd.DataFrame) -> Mapping[Any, Any]:
    """Return each method's row positions: slices if every method's rows are contiguous, and else arrays."""
    methods = rows["method"].array
    bounds = np.union1d(np.flatnonzero(methods[1:] != methods[:-1]) + 1, [0, len(rows)]).tolist()
    slices = {methods[start]: slice(start, stop) for start, stop in pairwise(bounds)}
    return slices if len(slices) == len(bounds) - 1 else rows.groupby("method", sort=False).indices


@contextmanager
def _detect_replacement(directory: Path) -> Iterator[None]:
    """Report errors in reading ``directory`` as ``InputError``, distinguishing a concurrent run from damage."""

    def get_modification_time() -> int | None:
        with suppress(OSError):
            return (directory / MANIFEST_FILE).stat().st_mtime_ns
        return None

    modification_time = get_modification_time()
    try:
        atomic_io.recover_pending_commit(directory)
        modification_time = get_modification_time()
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise build_damage_error(directory, MANIFEST_FILE) from error
    finally:
        if get_modification_time() != modification_time:
            raise InputError(f"Another run replaced the results in {directory} while they were read. Try again.")


def load_model(directory: Path, method: str, split_name: str = "final") -> Any:
    """Load one model of a result. ``split_name`` is "final", or a repeat and fold such as "0-3"."""
    manifest = Manifest.load(directory)
    if (path := manifest.models.get(method, {}).get(split_name)) is None:
        raise InputError(f'{directory} lacks a model of "{method}". Run the study again.')
    return _read_model(directory, manifest, path)


def _read_model(directory: Path, manifest: Manifest, path: str) -> Any:
    from ehrlab import storage
    from ehrlab.methods.calibration import RiskModel
    from ehrlab.methods.comparators.config import ComparatorConfig
    from ehrlab.methods.registry import METHODS

    for module in (ComparatorConfig.training_module, *(method.training_module for method in METHODS.values())):
        import_module(module)  # which registers the type tags that the file refers to
    try:
        with (directory / path).open("rb") as file:
            manifest.verify_file(directory, path, file)
            model = storage.load(file, name=path)
    except OSError as error:
        raise build_damage_error(directory, path) from error
    if not isinstance(model, RiskModel):
        raise build_damage_error(directory, path)
    return model
