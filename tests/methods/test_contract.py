"""The contract that every registered method and model must meet."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from support.cohorts import BINARY, SURVIVAL, make_synthetic_cohort, write_study
from support.methods import VARIANTS

from ehrlab import Result, run
from ehrlab.data.cohort import read_cohort
from ehrlab.evaluation.calibration_curves import DISTANCE_METRICS, HAZARD_SLOPE
from ehrlab.methods.registry import METHODS
from ehrlab.sampling.selection import select_sample

VARIABLES = [
    {"name": "last marker", "formula": "last('marker', within=60)", "predictor": False},
    {"name": "marker band", "formula": "cut(last_marker, 9, 11)"},
    {"name": "risky records", "formula": "count('risky') + has('smokes') * (age > 60)"},
]
COMMON = {"methods": VARIANTS, "variables": VARIABLES, "validation": {"folds": 2}, "masking": {"rates": [0, 0.5]}}
PATIENTS, EVENTS = make_synthetic_cohort()
SCANS = EVENTS[EVENTS["code"] == "bystander"][["patient_id", "time", "value"]].rename(columns={"value": "scan"})
JOINS = [{"file": "scans.csv", "on": "patient_id", "time": "time", "keep": "latest"}]
every_method = pytest.mark.parametrize("method", [variant["label"] for variant in VARIANTS])


@pytest.fixture(scope="module", params=[SURVIVAL, BINARY], ids=["survival", "binary"])
def run_study(request, tmp_path_factory):
    def run_with_tables(patients=PATIENTS, events=EVENTS, *, scans=SCANS, settings=None, save=False, **options):
        directory = tmp_path_factory.mktemp("study")
        scans.to_csv(directory / "scans.csv", index=False)
        study = write_study(
            directory, patients, events, request.param, COMMON, {"data": {"joins": JOINS}}, settings or {}
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ehrlab.methods.progressive_forest.training.BAG_COUNT", 12)  # bags are exchangeable
            result = run(study, **{"workers": 1, "out": directory / "out" if save else None} | options)
        assert not result.failures
        return result

    return run_with_tables


@pytest.fixture(scope="module")
def reference_result(run_study):
    return run_study(save=True)


@pytest.fixture(scope="module")
def folds(reference_result):
    return reference_result.get_method_rows("predictions", reference_result.methods[0])["fold"].to_numpy()


def assert_same_tables(result, other, method):
    for table in ("predictions", "masking", "features", "shap"):
        pd.testing.assert_frame_equal(
            *(r.get_method_rows(table, method).reset_index(drop=True) for r in (result, other)), check_exact=True
        )


@pytest.fixture(scope="module")
def result_with_later_records(run_study):
    cases = PATIENTS[PATIENTS["event"] == 1]["patient_id"]
    leaking_records = [("lab", "marker", 99.0), ("diagnosis", "risky", 7.5), ("aftermath", "a new code", np.nan)]
    later_records = [
        pd.DataFrame({"patient_id": cases, "time": 100.5, "domain": d, "code": c, "value": v})
        for d, c, v in leaking_records
    ]
    later_scans = pd.DataFrame({"patient_id": cases, "time": 100.5, "scan": 2.5})
    return run_study(events=pd.concat([EVENTS, *later_records]), scans=pd.concat([SCANS, later_scans]))


@every_method
def test_records_after_the_index_change_nothing(reference_result, result_with_later_records, method):
    assert_same_tables(reference_result, result_with_later_records, method)


@pytest.fixture(scope="module")
def reordered_result(run_study):
    patients, events = PATIENTS.sample(frac=1, random_state=1).iloc[:, ::-1], EVENTS.sample(frac=1, random_state=2)
    return run_study(patients, events, settings={"methods": VARIANTS[::-1]}, workers=3)


@every_method
def test_neither_order_nor_the_number_of_workers_matters(reference_result, reordered_result, method):
    assert_same_tables(reference_result, reordered_result, method)


@pytest.fixture(scope="module")
def tracked_ids(folds):
    return PATIENTS["patient_id"][folds == 0].iloc[::3]


@pytest.fixture(scope="module")
def perturbed_result(run_study, folds, tracked_ids):
    """Change every outcome in fold 0. Of its patients not in ``tracked_ids``, half are removed and half get extreme
    data.
    """
    patients = PATIENTS.copy()
    patients.loc[folds == 0, "event"] = 1 - patients["event"]
    patients.loc[folds == 0, "time"] = patients["time"][folds == 0].to_numpy()[::-1]
    others = patients["patient_id"][(folds == 0) & ~patients["patient_id"].isin(tracked_ids)]
    patients.loc[others.index, ["age", "sex", "bmi"]] = [999, "unheard of", np.nan]
    events = EVENTS.copy()
    events.loc[events["patient_id"].isin(others), ["time", "value"]] = [-5000, 1e6]
    extra = pd.DataFrame({"patient_id": others, "time": 50, "domain": "aaa", "code": "theirs alone", "value": 3})
    keep_mask = ~patients["patient_id"].isin(others.iloc[::2])
    return run_study(patients[keep_mask], pd.concat([events, extra]), folds=folds[keep_mask])


@every_method
def test_a_prediction_depends_on_no_outcome_and_no_other_patient_in_its_fold(
    reference_result, perturbed_result, tracked_ids, method
):
    before, after = (
        r.get_method_rows("predictions", method).set_index("patient_id").loc[tracked_ids]
        for r in (reference_result, perturbed_result)
    )
    assert not before["outcome"].equals(after["outcome"])
    # The distances of PsDF come from BLAS, whose rounding depends on a row's index in the batch.
    np.testing.assert_allclose(before[["score", "risk"]], after[["score", "risk"]], 0, 1e-6 if "psdf" in method else 0)


@pytest.fixture(scope="module")
def noise_result(run_study):
    patients, events = make_synthetic_cohort(500, noise_codes=3000, seed=3)
    patients[["time", "event"]] = patients[["time", "event"]].sample(frac=1, random_state=4).to_numpy()
    assert events["code"].nunique() > 2900
    # Without a prevalence there are no risks to calibrate, which saves three fits in four.
    scores_only = {"masking": {"rates": []}, "outcome": {"design": "case-control"}, "variables": []}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ehrlab.pipeline.tasks.MAX_EXPLAINED_PATIENTS", 10)
        return run_study(patients, events, settings=scores_only, workers=2)


@every_method
def test_shuffled_outcomes_give_an_auroc_of_half_among_thousands_of_noise_codes(noise_result, method):
    auroc = noise_result.get_method_rows("metrics", method).set_index("metric")["value"]["auroc"]
    assert auroc == pytest.approx(0.5, abs=0.09)  # over three standard errors; a leaky screen gives 0.8


@every_method
def test_masking_at_rate_zero_is_the_main_result_and_higher_rates_are_not(reference_result, method):
    masking = reference_result.get_method_rows("masking", method).set_index(["rate", "metric"])
    metrics = reference_result.get_method_rows("metrics", method).set_index("metric")
    # The smooth calibration curve is fitted only to the unmasked predictions.
    pd.testing.assert_frame_equal(masking.loc[0], metrics.drop([*DISTANCE_METRICS, HAZARD_SLOPE], errors="ignore"))
    assert not masking.loc[0].equals(masking.loc[0.5])  # a model without codes still has the recomputed variables


@every_method
def test_shap_values_add_up_to_the_held_out_score(reference_result, method):
    explained = reference_result.get_method_rows("explained", method).set_index("patient_id")
    total = explained["base"] + reference_result.get_method_rows("shap", method).groupby("patient_id")["shap"].sum()
    score = reference_result.get_method_rows("predictions", method).set_index("patient_id")["score"]
    inverse = {
        "score": lambda x: x,
        "log-odds": lambda x: 1 / (1 + np.exp(-x)),
        "cumulative hazard": lambda x: 1 - np.exp(-x),
        "log hazard": lambda x: 1 - np.exp(-np.exp(x)),
    }
    assert len(total) == len(PATIENTS)
    np.testing.assert_allclose(inverse[explained["scale"].iloc[0]](total[score.index]), score, atol=1e-6)


@every_method
def test_risk_keeps_the_order_of_scores_within_a_fold(reference_result, method):
    for _, rows in reference_result.get_method_rows("predictions", method).groupby("fold"):
        assert rows.sort_values("score")["risk"].is_monotonic_increasing
        assert np.isfinite(logit(rows["risk"])).all()


@pytest.fixture(scope="module")
def reloaded_result(reference_result):
    return Result.load(reference_result.study.directory / "out", models=True)


@every_method
def test_saved_models_give_the_same_scores(reference_result, reloaded_result, folds, method):
    sample = select_sample(
        read_cohort(reloaded_result.study.data, reloaded_result.study.directory), reloaded_result.study
    ).sample
    model, expected = (
        reloaded_result.models[method]["0-1"],
        reference_result.get_method_rows("predictions", method)[folds == 1],
    )
    scores = model.predictor.score(sample.take(folds == 1))
    np.testing.assert_array_equal([scores, model.predict_risk(scores)], expected[["score", "risk"]].T)
    np.testing.assert_array_equal(
        *(r.models[method]["final"].predictor.score(sample) for r in (reference_result, reloaded_result))
    )


def test_each_default_model_finds_a_planted_signal(run_study):
    # binary-rf has an AUROC of about 0.57 on the binary outcome, so its interval needs this many patients.
    result = run_study(
        *make_synthetic_cohort(4000),
        # regression reads records only through variables
        settings={"methods": [{"name": name} for name in METHODS if name != "regression"], "variables": []},
        workers=2,
    )
    auroc = result.metrics.query("metric == 'auroc'").set_index("method")
    assert (auroc["low"] > 0.5).all()
    assert (auroc["value"].drop("binary-rf") > 0.7).all()
    assert set(result.variables.query("rank == 1 and method != 'binary-rf'")["feature"]) == {"marker"}


def test_regression_finds_the_planted_signal_through_a_variable(run_study):
    variables = [{"name": "mean marker", "formula": "mean('marker')"}]
    settings = {"methods": [{"name": "regression", "bootstrap_samples": 10}], "variables": variables}
    result = run_study(*make_synthetic_cohort(1500), settings=settings)
    assert result.metrics.query("metric == 'auroc'")["value"].item() > 0.7
    assert result.variables.query("rank == 1")["feature"].item() == "mean marker"


@pytest.mark.parametrize("columns", [["age", "sex", "bmi"], ["constant"]])
def test_every_method_takes_a_flat_table(run_study, columns):
    patients = PATIENTS.assign(constant=1)[["patient_id", "time", "event", *columns]]
    result = run_study(patients, None, settings={"variables": [], "data": {"joins": []}})
    assert result.predictions[["score", "risk"]].notna().all(axis=None)
    assert "no measurements" in " ".join(result.notes["cox summary"])
    assert "no steps" in " ".join(result.notes["progressive-rf forest"])
