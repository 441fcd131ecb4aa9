"""Uno's C, time-dependent metrics, observed risks and the log-rank test, compared with reference results."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import AalenJohansenFitter, KaplanMeierFitter
from reference.pbc_landmark import load_pbc_at_landmark
from scipy import stats
from sklearn import metrics
from support.cohorts import SURVIVAL, make_synthetic_cohort, write_study

from ehrlab import run
from ehrlab.evaluation.discrimination import Concordance, ScoreRanking
from ehrlab.evaluation.horizons import bootstrap_horizon_metrics, list_horizons, tabulate_horizons
from ehrlab.evaluation.metrics import bootstrap_metrics, tabulate_metric_draws
from ehrlab.evaluation.survival import (
    compute_log_rank_test,
    estimate_event_free_curve,
    estimate_observed_risks,
    estimate_risk_group_curves,
)
from ehrlab.models import CoxModel
from ehrlab.results.summary import format_log_rank_test
from ehrlab.sampling.outcomes import Outcomes


def simulate_competing_risks(seed, size=120, horizon=7):
    """Simulate competing risks with tied times and tied scores."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size).round(1)
    times = np.ceil(rng.exponential([12 * np.exp(-x), np.full(size, 15), np.full(size, 15)]))
    cause = times.argmin(axis=0)
    return Outcomes(cause == 0, cause == 1, times.min(axis=0), horizon), x


def compute_censoring_survival(outcomes, time):
    """Return the censoring survival function G(time-), with events before censorings at a tied time."""
    censored_mask, duration = ~(outcomes.event | outcomes.competing), outcomes.duration
    counts = [
        (((duration == day) & censored_mask).sum(), (duration > day).sum())
        for day in np.unique(duration[duration < time])
    ]
    return np.prod(
        [
            remaining_count / (remaining_count + censored_count)
            for censored_count, remaining_count in counts
            if censored_count
        ]
    )


def test_pbc_matches_survival_and_risk_regression():
    """R's values use ages to the day, and the demo's are to a tenth of a year. Uno's C is for the demo's ages."""
    X, y = load_pbc_at_landmark("last")
    outcomes, rows = Outcomes(y[:, 1] == 1, np.zeros(len(y), bool), y[:, 0], 1095), np.arange(len(y))
    risk = CoxModel().fit(X, y).event_probability(X, 1095)
    actual = tabulate_metric_draws(bootstrap_metrics({0: [(risk, risk)]}, outcomes, rows))[0].set_index("metric")
    assert actual["value"][["c_index", "uno_c"]].tolist() == pytest.approx([0.8170174794, 0.8601463132])
    assert actual["high"]["uno_c"] - actual["low"]["uno_c"] == pytest.approx(3.92 * 0.02613, rel=0.1)
    table = tabulate_horizons(bootstrap_horizon_metrics({"cox": [risk]}, {"cox": risk[None]}, [1095], outcomes, rows))
    assert table["value"].tolist() == pytest.approx([0.886914235, 0.101634819, 0.162417365], abs=2e-4)
    assert (table["high"] - table["low"])[:2].tolist() == pytest.approx([3.92 * 0.02888, 3.92 * 0.01285], rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_unos_c_of_a_draw_follows_its_definition_with_competing_events(seed):
    outcomes, x = simulate_competing_risks(seed)
    rows = np.random.default_rng(seed).integers(len(x), size=len(x))
    resampled, score = outcomes.take(rows), x[rows]
    censoring_survival, concordant, total = (
        np.array([compute_censoring_survival(resampled, time) for time in resampled.duration]),
        0,
        0,
    )
    for case in np.flatnonzero(resampled.is_case):
        time = resampled.duration[case]
        at_risk_mask = (resampled.duration > time) | ((resampled.duration == time) & ~resampled.event)
        weights = (
            at_risk_mask / censoring_survival[case]
            + (resampled.competing & (resampled.duration < time)) / censoring_survival
        ) / censoring_survival[case]
        concordant, total = (
            concordant + weights @ ((score[case] > score) + (score[case] == score) / 2),
            total + weights.sum(),
        )
    counts = np.bincount(rows, minlength=len(x))[:, None] * 1.0
    _, uno = Concordance(ScoreRanking(x), outcomes).compute_indices(counts, outcomes.compute_censoring_weights(counts))
    assert uno[0] == pytest.approx(concordant / total)


def test_each_horizon_has_its_own_cases_and_weights():
    outcomes, x = simulate_competing_risks(0, horizon=12)
    horizons = list_horizons(outcomes)
    assert horizons == [3, 6, 9, 12]
    assert (outcomes.duration >= 15).sum() < 10
    probabilities = -np.expm1(-np.outer(horizons, np.exp(x)) / 15)
    table = tabulate_horizons(
        bootstrap_horizon_metrics({"m": [x]}, {"m": probabilities}, horizons, outcomes, np.arange(len(x)))
    ).query("method == 'm'")
    for horizon, probability in zip(horizons, probabilities, strict=True):
        known = outcomes.event | outcomes.competing | (outcomes.duration >= horizon)
        weights = known / [compute_censoring_survival(outcomes, min(time, horizon)) for time in outcomes.duration]
        case = outcomes.event & (outcomes.duration <= horizon)
        assert table[table["horizon"] == horizon]["value"].tolist() == pytest.approx(
            [
                metrics.roc_auc_score(case, x, sample_weight=weights),
                np.average((case - probability) ** 2, weights=weights),
            ]
        )


def test_the_incidence_band_has_aalen_johansens_variance():
    rng = np.random.default_rng(0)
    time, cause = rng.exponential(size=80), rng.integers(0, 3, 80)
    curve = estimate_event_free_curve(Outcomes(cause == 1, cause == 2, time, 1.0)).iloc[20:-2]
    variance = AalenJohansenFitter().fit(time, cause, 1).variance_.iloc[20:-2].to_numpy()
    event_free_probability = curve["event_free"].to_numpy()
    np.testing.assert_allclose(
        curve["low"],
        event_free_probability
        ** np.exp(1.959964 * variance**0.5 / (event_free_probability * -np.log(event_free_probability))),
        1e-6,
    )


def test_observed_risk_accounts_for_competing_events():
    times = np.random.default_rng(0).exponential([[1 / 0.05], [1 / 0.15], [1 / 0.1]], (3, 30_000))
    outcomes = Outcomes(times.argmin(axis=0) == 0, times.argmin(axis=0) == 1, times.min(axis=0), 5)
    (actual,) = estimate_observed_risks(np.full(30_000, 0.22), outcomes).itertuples()
    assert actual.low < 0.25 * (1 - np.exp(-1)) < actual.high < 0.17
    assert 1 - KaplanMeierFitter().fit(outcomes.duration, outcomes.event).predict(5) == pytest.approx(0.22, abs=0.01)


@pytest.mark.parametrize("has_competing_events", [False, True])
def test_repeating_each_persons_row_does_not_narrow_the_intervals(has_competing_events):
    rng = np.random.default_rng(0)
    kind, duration, risk = rng.integers(3, size=120), rng.integers(1, 12, 120) * 1.0, np.arange(120) % 3 / 4
    outcomes = Outcomes(kind == 0, (kind == 1) & has_competing_events, duration, 8)
    people = np.repeat(np.arange(120), 4)
    repeated = Outcomes(outcomes.event[people], outcomes.competing[people], duration[people], 8)
    np.testing.assert_allclose(
        estimate_observed_risks(np.zeros(480), repeated, people)[["observed", "low", "high"]],
        estimate_observed_risks(np.zeros(120), outcomes)[["observed", "low", "high"]],
    )
    np.testing.assert_allclose(
        estimate_risk_group_curves(risk[people], repeated, people)[["event_free", "low", "high"]],
        estimate_risk_group_curves(risk, outcomes)[["event_free", "low", "high"]],
        atol=1e-6,
    )


def test_a_group_without_events_has_no_interval_and_one_without_follow_up_no_risk():
    event = np.array([0, 0, 0, 1, 0, 0, 1, 0, 1], bool)
    outcomes = Outcomes(event, np.zeros(9, bool), np.array([9, 9, 9, 2, 3, 4, 1, 9, 7.0]), 5)
    groups = estimate_observed_risks(np.arange(9) / 10, outcomes)
    np.testing.assert_allclose(groups[["predicted", "observed"]], [[0.1, 0], [0.4, np.nan], [0.7, 1 / 3]])
    assert groups["low"].notna().tolist() == [False, False, True]


def test_horizon_tables_match_the_metrics_at_the_study_horizon(tmp_path):
    settings = {"methods": [{"name": "cox"}, {"name": "psdf", "model": "logistic", "label": "classifier"}]}
    result = run(write_study(tmp_path, *make_synthetic_cohort(), SURVIVAL, settings, masking={"rates": []}), workers=1)
    at_horizon = (
        result.details["horizons"].query("horizon == 60").drop(columns="horizon").set_index(["method", "metric"])
    )
    pd.testing.assert_frame_equal(
        at_horizon.query("metric == 'auroc'"),
        result.table("metrics").set_index(["method", "metric"]).query("metric == 'auroc'"),
    )
    cox = result.get_method_rows("predictions", "cox").dropna()
    brier = at_horizon.xs("brier", level="metric")["value"]
    assert sorted(brier.index) == ["", "Plain baseline", "cox"]
    assert brier["cox"] == pytest.approx(np.average((cox["outcome"] - cox["score"]) ** 2, weights=cox["weight"]))
    assert result.get_method_rows("observed_risks", "cox")["events"].sum() == cox["outcome"].sum()
    assert result.details["log_rank"]["method"].tolist() == result.compared_methods
    assert f"χ² = {result.get_method_rows('log_rank', 'cox')['statistic'].item():.1f} (2 df)" in format_log_rank_test(
        result, "cox"
    )
    assert format_log_rank_test(replace(result, details={}), "cox") == ""


def test_log_rank_test_matches_scipy_and_censors_competing_events():
    rng = np.random.default_rng(0)
    scores, causes = np.repeat([0.0, 1.0], [80, 20]), rng.integers(0, 3, 100)  # ties leave two groups
    durations = np.ceil(rng.exponential(10 - 5 * scores))
    test = compute_log_rank_test(scores, Outcomes(causes == 1, causes == 2, durations, 5)).iloc[0]
    groups = (stats.CensoredData.right_censored(durations[scores == s], causes[scores == s] != 1) for s in (0, 1))
    expected = stats.logrank(*groups)
    assert test.tolist() == pytest.approx([expected.statistic**2, 1, expected.pvalue])


@pytest.mark.parametrize(("scores", "has_events"), [(np.zeros(9), True), (np.arange(9.0), False)])
def test_log_rank_test_is_undefined_for_one_group_or_no_events(scores, has_events):
    outcomes = Outcomes(np.full(9, has_events), np.zeros(9, bool), np.arange(1.0, 10))
    assert compute_log_rank_test(scores, outcomes)[["statistic", "p"]].isna().all(axis=None)
