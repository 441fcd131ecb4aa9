"""Model files: type tags, field schemas, the format-1 migration, and mutated arrays."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from ehrlab import InputError, Result, storage
from ehrlab.core import migration
from ehrlab.core.diagnostics import UNTYPED_NOTE
from ehrlab.evaluation.shap_values import compute_attribution
from ehrlab.features.pipeline import Feature
from ehrlab.features.preprocessing import MedianImputer
from ehrlab.methods.calibration import Recalibration
from ehrlab.models import CoxModel
from ehrlab.pipeline.inference.scoring import load_scoring_input
from ehrlab.results.result import load_model

RESULT_NAMES = ("competing", "survival", "binary")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    zipfile.ZipFile(Path(__file__).parent / "stored/all-models-format-1.zip").extractall(directory)
    return directory


def serialize_value(value):
    """Return the JSON document and the arrays of the file that holds ``value``."""
    storage.save(value, file := io.BytesIO())
    arrays = dict(np.load(io.BytesIO(file.getvalue())))
    return json.loads(arrays.pop("outline").tobytes()), arrays


def deserialize_value(outline, arrays=frozendict()):
    np.savez(file := io.BytesIO(), outline=np.frombuffer(json.dumps(outline).encode(), np.uint8), **arrays)
    return storage.load(io.BytesIO(file.getvalue()), name="model.npz")


def test_a_file_names_the_type_tag_and_not_the_class():
    outline, _ = serialize_value(Recalibration(0.5, 2.0, 1e-6, True))
    fields = {"intercept": 0.5, "slope": 2.0, "resolution": 1e-6, "uses_log_hazard": True}
    assert outline == {"format": 2, "value": {"type": "recalibration", "fields": fields}}


@pytest.mark.parametrize("format_version", [1, 2])
def test_a_renamed_field_is_rejected_instead_of_taking_its_default(format_version):
    fields = {"intercept": 0.5, "slope": 2.0, "resolution": 1e-6, "is_hazard": True}
    encoded = {1: {"class": "Recalibration", "state": fields}, 2: {"type": "recalibration", "fields": fields}}
    expected = rf"unexpected fields \['is_hazard'\] and .*'uses_log_hazard'\] \(format_version={format_version}\)"
    with pytest.raises(InputError, match=expected):
        deserialize_value({"format": format_version, "value": encoded[format_version]})


@pytest.mark.parametrize(
    ("outline", "expected"),
    [
        ({"format": 2, "value": {"type": "tree.oak", "fields": {}}}, "type tag 'tree.oak' is not registered"),
        ({"format": 2, "value": {"class": "LogOdds", "state": {"least": 0.1}}}, "no encoding"),
        ({"format": 3}, r"newer ehrlab \(format_version=3\)"),
        ({"format": 2, "value": {"array": "absent"}}, "damaged"),
    ],
)
def test_an_unreadable_file_says_why(outline, expected):
    with pytest.raises(InputError, match=expected):
        deserialize_value(outline)


def test_an_undeclared_attribute_is_not_saved():
    step = MedianImputer(np.zeros(2))
    vars(step)["means"] = np.zeros(2)
    with pytest.raises(ValueError, match=r"unexpected fields \['means'\]"):
        serialize_value(step)


def test_an_estimator_fitted_on_a_data_frame_keeps_its_column_names():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(40, 2)), columns=["age", "bmi"])
    model = CoxModel().fit(X, np.column_stack([random.exponential(size=40), np.ones(40)]))
    np.testing.assert_array_equal(deserialize_value(*serialize_value(model)).predict(X), model.predict(X))


@pytest.mark.parametrize(("indices", "indptr"), [([0, 3], [0, 1, 2]), ([0, -1], [0, 1, 2]), ([0, 1], [0, 2, 0])])
def test_a_sparse_matrix_with_an_invalid_index_is_rejected(indices, indptr):
    outline, arrays = serialize_value(sparse.csr_array(np.eye(2, 3)))
    with pytest.raises(InputError, match=r"indices|indptr"):
        deserialize_value(outline, arrays | {"a1": np.array(indices), "a2": np.array(indptr)})


def test_a_model_must_take_as_many_features_as_its_design_gives(archive):
    outline, arrays = serialize_value(load_model(archive / "competing", "cox:summary"))
    array_key = outline["value"]["fields"]["predictor"]["fields"]["design"]["fields"]["selected_columns"]["array"]
    with pytest.raises(InputError, match=r"predictor: model: event: n_features_in_: dimension 'features'"):
        deserialize_value(outline, arrays | {array_key: arrays[array_key][:-1]})


def test_format_1_notes_become_untyped_diagnostics(archive):
    result = Result.load(archive / "binary", models=True)
    expected = UNTYPED_NOTE(text="The outcome is yes/no, so the regression is logistic.")
    assert result.rules_version == 1
    assert expected in result.diagnostics["cox:summary"]
    assert expected in result.models["cox:summary"]["final"].predictor.diagnostics


def test_renaming_a_field_needs_only_an_entry_in_the_migration(monkeypatch):
    monkeypatch.setitem(migration.TYPE_TAGS, "OldRecalibration", "recalibration")
    monkeypatch.setitem(migration.RENAMED_FIELDS, "OldRecalibration", {"tilt": "slope"})
    monkeypatch.setitem(migration.ADDED_FIELDS, "OldRecalibration", {"uses_log_hazard": True})
    encoded = {"class": "OldRecalibration", "state": {"intercept": 0.5, "tilt": 2.0, "resolution": 1e-6}}
    assert deserialize_value({"format": 1, "value": encoded}) == Recalibration(0.5, 2.0, 1e-6, True)


def test_renaming_a_table_or_a_column_needs_only_an_entry_in_the_migration(archive, monkeypatch):
    expected = pd.read_parquet(archive / "binary/details/blend.parquet")["weight"]
    monkeypatch.setitem(migration.RENAMED_TABLES, "blend", "ensemble")
    monkeypatch.setitem(migration.RENAMED_COLUMNS, "blend", {"weight": "coefficient"})
    result = Result.load(archive / "binary", defer_details=True)
    assert "blend" not in result.details
    assert result.details["ensemble"]["coefficient"].equals(expected)
    assert result.details.read_columns("ensemble", ["coefficient"])[0].equals(expected)
    assert list(load_model(archive / "binary", "stack").predictor.tables["ensemble"]) == ["member", "coefficient"]


def find_fields(encoded):
    """Yield ``(type_tag, fields, name)`` for every field of every serialized object in a JSON document."""
    if isinstance(encoded, dict) and "type" in encoded:
        yield from ((encoded["type"], encoded["fields"], name) for name in encoded["fields"])
        encoded = encoded["fields"]
    if isinstance(encoded, dict | list):
        for item in encoded.values() if isinstance(encoded, dict) else encoded:
            yield from find_fields(item)


def mutate_array(array, random):
    """Yield copies of ``array`` with another shape, dtype or element."""
    yield from (array[None], array.astype(random.choice(["f2", "i1", ">f8", "U3"])))
    for axis in range(array.ndim):
        yield from (np.delete(array, slice(-1, None), axis), np.concatenate([array, array], axis))
    yield array[:0]
    for value in (-2, 0, array.max() + 1, 2**31 - 1) if array.size and array.dtype.kind in "iu" else ():
        mutated = array.copy()
        mutated.flat[random.integers(array.size)] = np.array(value).astype(array.dtype)
        yield mutated


def mutate_field(encoded, arrays, random):
    """Yield an encoded value and the arrays that go with it, for each mutation of one field."""
    match encoded:
        case {"array": key}:
            yield from ((encoded, arrays | {key: mutated}) for mutated in mutate_array(arrays[key], random))
        case [first, *_] | {"sparse": [first, *_]}:
            for item in encoded["sparse"] if isinstance(encoded, dict) else [first]:
                if isinstance(item, dict) and "array" in item:
                    yield from ((encoded, mutated) for _, mutated in mutate_field(item, arrays, random))
            if isinstance(encoded, list):
                yield from ((encoded[:-1], arrays), ([first, *encoded], arrays))
        case int() if not isinstance(encoded, bool):
            yield from ((value, arrays) for value in (-1, 0, encoded + 1, 2**40))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from casts that overflow
def test_every_mutation_is_rejected_or_scores_without_an_error(archive):
    """Each field of each stored class is mutated in the smallest archived model that has it."""
    random, models = np.random.default_rng(0), []
    for name in RESULT_NAMES:
        result = Result.load(archive / name, models=True)
        sample = load_scoring_input(result, archive / "patients.csv", [archive / "events.csv"]).sample
        sample = sample.take(np.arange(len(sample)) < 4)
        for split_models in result.models.values():
            vars(split_models["final"].predictor)[
                "tables"
            ] = {}  # scoring does not read them, and they are slow to copy
            models.append((*serialize_value(split_models["final"]), sample))
    mutated_fields, rejected_count, accepted_count = set(), 0, 0
    for outline, arrays, sample in sorted(models, key=lambda model: len(model[1])):
        for type_tag, fields, name in list(find_fields(outline["value"])):
            original = fields[name]
            if (type_tag, name) in mutated_fields:
                continue
            for fields[name], mutated_arrays in mutate_field(original, arrays, random):
                mutated_fields.add((type_tag, name))
                try:
                    model = deserialize_value(outline, mutated_arrays)
                except InputError:
                    rejected_count += 1
                    continue
                accepted_count += 1
                assert model.predict_risk(model.predictor.score(sample)).shape == (len(sample),), (type_tag, name)
                compute_attribution(model.predictor, sample, seed=0)
            fields[name] = original
    assert rejected_count > 500
    assert accepted_count > 50
    assert len({type_tag for type_tag, _ in mutated_fields}) >= 40


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u8", ">f8", "i2"])
@pytest.mark.parametrize("distinct_count", [1, 256, 257, 20_000])
@pytest.mark.parametrize("order", "CF")
def test_a_large_array_keeps_every_bit(dtype, distinct_count, order):
    array = np.random.default_rng(0).integers(distinct_count, size=(100, 60)).astype(dtype, order=order)
    if array.dtype.kind == "f":
        array[0, :3] = np.nan, -0.0, np.inf
    loaded = deserialize_value(*serialize_value(array))
    assert (loaded.dtype, loaded.shape, loaded.strides) == (array.dtype, array.shape, array.strides)
    assert loaded.tobytes() == array.tobytes()


def test_an_array_of_few_values_takes_about_its_entropy():
    rng = np.random.default_rng(0)
    storage.save(rng.choice(rng.random(16), 100_000), file := io.BytesIO())
    assert len(file.getvalue()) < 1.1 * 100_000 * 4 / 8


@pytest.mark.parametrize(
    "items",
    [
        [Feature(f"gene {index}", " (missing)", "table") for index in range(100)],
        [(f"gene {index}", "number", "") for index in range(100)],
        [(index, ("nested",)) for index in range(100)],
        [*range(100), "text", None],
    ],
)
def test_a_long_list_is_restored_exactly(items):
    assert deserialize_value(*serialize_value(items)) == items


@pytest.mark.parametrize(
    "changes", [{"names": ["variable", "detail", "domain", "sort"]}, {"rows": [["a", "", "", 1]]}, {"rows": [["a"]]}]
)
def test_corrupt_rows_of_a_long_list_are_rejected(changes):
    outline, _ = serialize_value([Feature("gene", "", "table")] * 100)
    with pytest.raises(InputError, match="Cannot deserialize"):
        deserialize_value(outline | {"value": outline["value"] | changes})
