"""Estimates, intervals and tests, against statsmodels, lifelines and simulation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter
from scipy.special import logit
from support.regression import HORIZON, TERMS, build_sample, fit_model, fit_tables, predict_risks, simulate_patients

from ehrlab.methods.regression.inference import Estimate, PooledEstimate, estimate_coefficients
from ehrlab.methods.regression.multiple_imputation import find_nearest
from ehrlab.methods.regression.splines import compute_spline_basis

PATIENTS = simulate_patients()
DESIGN = pd.DataFrame(
    {
        "stage = II": PATIENTS["stage"] == "II",
        "stage = III": PATIENTS["stage"] == "III",
        "log(size)": np.log(PATIENTS["size"]),
        "nodes": PATIENTS["nodes"],
        "nodes'": compute_spline_basis(PATIENTS["nodes"].to_numpy(), np.array([0.0, 1, 9]))[:, 0],
        "age": PATIENTS["age"],
        "sex = m": PATIENTS["sex"] == "m",
        "age × sex = m": PATIENTS["age"] * (PATIENTS["sex"] == "m"),
    }
).astype(float)
LIMITS = ["coefficient", "low", "high"]


def fit_statsmodels(design=DESIGN, case=PATIENTS["case"], **options):
    return sm.Logit(case, design.assign(intercept=1.0)).fit(disp=False, **options)


def fit_lifelines(status):
    table = DESIGN.assign(time=PATIENTS["time"].clip(upper=HORIZON))
    table["event"] = (PATIENTS["status"] == status) & (PATIENTS["time"] <= HORIZON)
    return CoxPHFitter().fit(table, "time", "event", fit_options={"precision": 1e-10, "r_precision": 1e-14})


@pytest.fixture(scope="module")
def logistic_fit():
    return fit_tables(build_sample(PATIENTS))


@pytest.fixture(scope="module")
def competing_fit():
    return fit_tables(build_sample(PATIENTS, "competing"))


def test_logistic_coefficients_match_statsmodels(logistic_fit):
    expected, table = fit_statsmodels(), logistic_fit[1]["coefficients"]
    assert table["term"].tolist() == [*DESIGN, "(intercept)"]
    np.testing.assert_allclose(table[LIMITS], np.column_stack([expected.params, expected.conf_int()]), atol=1e-6)


def test_the_risk_is_the_equations_own(logistic_fit):
    np.testing.assert_allclose(
        predict_risks(logistic_fit[0], build_sample(PATIENTS)), fit_statsmodels().predict(), 1e-6
    )


@pytest.mark.parametrize(
    ("term", "hypothesis", "indices"),
    [("stage", "association", [0, 1]), ("nodes", "nonlinearity", [4]), ("age", "association", [5, 7]),
     ("age × sex", "interaction", [7])],
)  # fmt: skip
def test_wald_tests_match_statsmodels(logistic_fit, term, hypothesis, indices):
    tests = logistic_fit[1]["regression_tests"].set_index(["term", "hypothesis"])
    expected = fit_statsmodels().wald_test(np.eye(9)[indices], scalar=True)
    assert tests.loc[(term, hypothesis), "p"] == pytest.approx(expected.pvalue, rel=1e-4)


def test_an_effect_curve_with_an_interaction_matches_statsmodels(logistic_fit):
    rows = logistic_fit[1]["regression_effects"].query("variable == 'age' and condition == 'sex = m'")
    weights = np.outer(rows["value"] - float(rows["reference"].iloc[0]), np.eye(9)[[5, 7]].sum(axis=0))
    np.testing.assert_allclose(np.log(rows[["low", "high"]]), fit_statsmodels().t_test(weights).conf_int(), atol=1e-6)


@pytest.mark.parametrize(("status", "prefix"), [(1, ""), (2, "competing: ")])
def test_cause_specific_coefficients_match_lifelines(competing_fit, status, prefix):
    expected = fit_lifelines(status).summary[["coef", "coef lower 95%", "coef upper 95%"]]
    table = competing_fit[1]["coefficients"].set_index("term").loc[[prefix + name for name in DESIGN]]
    np.testing.assert_allclose(table[LIMITS], expected, atol=1e-4)


def test_grouped_rows_get_statsmodels_cluster_robust_errors():
    groups = np.arange(len(PATIENTS)) // 4
    expected = fit_statsmodels(cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False})
    estimate = estimate_coefficients(DESIGN.to_numpy(), PATIENTS["case"].to_numpy(float), groups)
    np.testing.assert_allclose(estimate.covariance, expected.cov_params() * 100 / 99, rtol=1e-5)


def test_grouped_rows_get_lifelines_cluster_robust_errors():
    table = DESIGN.iloc[:120, 2:4].assign(time=PATIENTS["time"] + PATIENTS.index / 1e4, event=PATIENTS["status"] == 1)
    groups = np.arange(120) // 3
    expected = CoxPHFitter().fit(table.assign(group=groups), "time", "event", cluster_col="group").standard_errors_
    estimate = estimate_coefficients(table.iloc[:, :2].to_numpy(), table.iloc[:, 2:].to_numpy(float), groups)
    np.testing.assert_allclose(np.sqrt(np.diag(estimate.covariance) * 39 / 40), expected, rtol=1e-3)


@pytest.mark.parametrize("outcome_columns", ["case", ["time", "case"]])
def test_a_level_within_one_group_has_no_narrower_interval_than_ungrouped(outcome_columns):
    groups, y = np.arange(len(PATIENTS)) // 10, PATIENTS[outcome_columns].to_numpy(float)
    X = np.column_stack([groups == 0, PATIENTS["age"]])
    grouped, ungrouped = (estimate_coefficients(X, y, labels) for labels in (groups, np.arange(len(y))))
    assert grouped.covariance[0, 0] == pytest.approx(ungrouped.covariance[0, 0], rel=0.1)


def test_rubins_rules_match_a_calculation_by_hand():
    estimates = [Estimate(np.array([value]), np.array([[0.04]]), 1e9) for value in (0.9, 1.0, 1.1)]
    # T = 0.04 + (1 + 1/3) × 0.01, on 2 × (1 + 3)² = 32 degrees of freedom, whose t quantile is 2.036933.
    contrast = PooledEstimate.from_estimates(estimates).estimate_contrasts(np.eye(1))
    assert contrast.high[0] == pytest.approx(1 + 2.036933 * np.sqrt(0.04 + 0.04 / 3))


@pytest.mark.parametrize("link", ["logit", "cox"])
def test_multiple_imputation_removes_the_bias_of_complete_cases(link):
    patients, terms = simulate_patients(3000), ["log(size)", "stage", "age", "log(nodes + 1)"]
    expected = fit_tables(build_sample(patients, link), terms)[1]["regression_ratios"].set_index("term")["ratio"]
    is_case = build_sample(patients, link).outcomes.is_case
    draws = np.random.default_rng(0).random((2, 3000))
    patients["size"] = patients["size"].mask(draws[0] < np.where(is_case & (patients["age"] > 60), 0.75, 0.2))
    patients["stage"] = patients["stage"].mask(draws[1] < 0.2)
    ratios = fit_tables(build_sample(patients, link), terms, imputations=10)[1]["regression_ratios"].set_index("term")
    assert expected.between(ratios["low"], ratios["high"]).all()
    assert ratios.loc["age", "complete_high"] < expected["age"]


def test_complete_case_ratios_match_statsmodels():
    is_complete = PATIENTS.index % 5 > 0
    ratios = fit_tables(build_sample(PATIENTS.assign(size=PATIENTS["size"].where(is_complete))))[1]["regression_ratios"]
    expected = fit_statsmodels(DESIGN[is_complete], PATIENTS["case"][is_complete]).params["log(size)"]
    assert ratios.set_index("term").loc["log(size)", "complete_ratio"] == pytest.approx(np.exp(expected))


def test_separation_adds_a_ridge_names_the_term_and_withholds_intervals():
    patients = PATIENTS.assign(smoker=PATIENTS["case"] * (PATIENTS.index < 40))
    model, tables = fit_tables(build_sample(patients), ["smoker", "age"])
    assert [item.parameters["names"] for item in model.predictor.diagnostics] == [("smoker",)]
    assert tables["coefficients"]["low"].isna().all()


def test_the_prevalence_offset_is_in_the_risk_and_the_intercept():
    sample = build_sample(PATIENTS)
    model, tables = fit_tables(sample, prevalence=0.02)
    expected = fit_statsmodels().fittedvalues + logit(0.02) - logit(PATIENTS["case"].mean())
    np.testing.assert_allclose(logit(predict_risks(model, sample)), expected, atol=1e-6)
    np.testing.assert_allclose(
        DESIGN.assign(one=1) @ tables["coefficients"]["coefficient"].to_numpy(), expected, atol=1e-6
    )


@pytest.fixture(scope="module")
def overfitted_study():
    """A small training sample with noise columns, and many new patients."""
    patients = simulate_patients(2150)
    names = [f"noise{index}" for index in range(14)]
    patients[names] = np.random.default_rng(1).normal(size=(len(patients), 14))
    return patients[:150], patients[150:], [*names, "size", "nodes"]


def test_the_corrected_slope_is_near_that_of_new_patients(overfitted_study):
    training, test, names = overfitted_study
    model, tables = fit_tables(build_sample(training, names=names), [], bootstrap_samples=60)
    log_odds = pd.DataFrame({"x": logit(predict_risks(model, build_sample(test, names=names)))}, test.index)
    corrected = tables["regression_optimism"].set_index("metric")["corrected"]
    assert corrected["calibration_slope"] == pytest.approx(fit_statsmodels(log_odds, test["case"]).params["x"], abs=0.2)


@pytest.mark.parametrize("link", ["logit", "cox", "competing"])
def test_shrinkage_improves_new_patients_brier_score(overfitted_study, link):
    training, test = (build_sample(table, link, names=overfitted_study[2]) for table in overfitted_study[:2])
    risks = [
        predict_risks(fit_model(training, [], shrinkage=flag, bootstrap_samples=20), test) for flag in (False, True)
    ]
    plain, shrunk = np.average((np.array(risks) - test.outcomes.is_case) ** 2, 1, test.outcomes.weights)
    assert shrunk < plain


@pytest.mark.parametrize(("link", "prevalence"), [("logit", 0.1), ("cox", None), ("competing", None)])
def test_reading_the_nomogram_gives_the_models_risk(link, prevalence):
    model, tables = fit_tables(build_sample(PATIENTS, link), TERMS, prevalence=prevalence)
    ticks = tables["nomogram"].drop_duplicates(["title", "label"]).set_index(["title", "label"])["position"]
    values = {"stage": "III", "size": "20", "nodes": "4", "age, if sex = m": "70"}

    def add_points(prefix):
        return 100 * sum(ticks[prefix + title, label] for title, label in values.items())

    def read_risk(title):
        totals, risks = ticks[next(name for name, _ in ticks.index if name.startswith("Total"))], ticks[title]
        position = add_points("") * totals.iloc[1] / float(totals.index[1])
        return np.interp(position, risks, risks.index.str.rstrip("%").astype(float) / 100)

    titles = [title for title in tables["nomogram"]["title"].unique() if title.startswith("Risk")]
    risks = list(map(read_risk, titles))
    if link == "competing":
        risks = [np.interp(add_points("Competing: "), [float(title.split()[-1]) for title in titles], risks)]
    patient = PATIENTS[:1].assign(stage="III", size=20, nodes=4, age=70, sex="m")
    assert risks[0] == pytest.approx(predict_risks(model, build_sample(patient, link))[0], abs=0.01)


def test_a_ratio_in_an_interaction_is_at_its_partners_median(logistic_fit):
    row, median = (
        logistic_fit[1]["regression_ratios"].set_index("term").loc["sex = m"],
        PATIENTS["age"].quantile(0.5, "lower"),
    )
    expected = fit_statsmodels().t_test(np.array([0, 0, 0, 0, 0, 0, 1, median, 0])).conf_int()[0]
    assert row["comparison"] == f"against f, where age is {median:g}"
    np.testing.assert_allclose(np.log([row["low"], row["high"]]), expected, atol=1e-6)


def test_an_interactions_ratio_is_its_coefficient(logistic_fit):
    ratio = logistic_fit[1]["regression_ratios"].set_index("term").loc["age × sex = m", "ratio"]
    assert np.log(ratio) == pytest.approx(fit_statsmodels().params["age × sex = m"])


def test_cox_risks_match_lifelines_and_continue_after_the_horizon():
    sample = build_sample(PATIENTS, "cox")
    predictor, expected = fit_model(sample).predictor, fit_lifelines(1).predict_survival_function(DESIGN, [HORIZON])
    later_risks = predictor.model.event_probability(predictor.design.build_matrix(sample), 2 * HORIZON)
    np.testing.assert_allclose(predictor.score(sample), 1 - expected.iloc[0], atol=0.005)  # its baseline ignores ties
    assert (later_risks > predictor.score(sample)).all()


@pytest.mark.parametrize("point_count", [12, 20, 300])
def test_nearest_donors_match_a_full_sort_of_the_distances(point_count):
    points, queries = np.split(np.random.default_rng(0).normal(size=(point_count + 50, 1)), [point_count])
    expected = np.argsort(np.abs(2 * queries - points.T))[:, :10]
    np.testing.assert_array_equal(find_nearest(points, 2 * queries, 10), expected)
