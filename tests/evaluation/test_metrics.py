import numpy as np
import pandas as pd
import pytest
from lifelines import AalenJohansenFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from ehrlab.evaluation.discrimination import Concordance, CurveAreas, ScoreRanking
from ehrlab.evaluation.horizons import bootstrap_horizon_metrics
from ehrlab.evaluation.metrics import bootstrap_metrics, tabulate_metric_draws
from ehrlab.evaluation.operating_points import compute_averaged_curve, compute_curve_points, compute_operating_points
from ehrlab.evaluation.survival import _estimate_aalen_johansen, estimate_event_free_curve
from ehrlab.sampling.outcomes import Outcomes

parametrize_seeds = pytest.mark.parametrize("seed", range(5))


def simulate_patients(seed, size=200):
    """Simulate tied times and tied risks, with censoring at event times and at the horizon."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size)
    failure, censoring_time = np.ceil(rng.exponential(12 * np.exp(-x))), np.ceil(rng.exponential(15, size))
    return Outcomes(failure <= censoring_time, np.zeros(size, bool), np.minimum(failure, censoring_time), 8), expit(
        x
    ).round(1).clip(0.05, 0.95)


def compute_reference_weights(outcomes):
    time, event = outcomes.duration, outcomes.event

    def compute_censoring_survival(t):
        days = [day for day in np.unique(time[~event]) if day < t]
        return np.prod(
            [1 - ((time == day) & ~event).sum() / ((time > day) | ((time == day) & ~event)).sum() for day in days]
        )

    return np.array(
        [
            (e or t >= outcomes.horizon) / compute_censoring_survival(min(t, outcomes.horizon))
            for t, e in zip(time, event, strict=True)
        ]
    )


@parametrize_seeds
def test_censoring_weights_follow_their_definition_and_give_kaplan_meier(seed):
    outcomes, _ = simulate_patients(seed)
    np.testing.assert_allclose(outcomes.weights, compute_reference_weights(outcomes))
    survival = KaplanMeierFitter().fit(outcomes.duration, outcomes.event).predict(8)
    assert np.average(outcomes.is_case, weights=outcomes.weights) == pytest.approx(1 - survival)


@parametrize_seeds
def test_metrics_match_scikit_learn_and_lifelines(seed):
    outcomes, risk = simulate_patients(seed)
    table = tabulate_metric_draws(bootstrap_metrics({"m": [(risk, risk)]}, outcomes, np.arange(200)))["m"].set_index(
        "metric"
    )
    y, weights = outcomes.is_case, compute_reference_weights(outcomes)
    precisions, recalls, _ = metrics.precision_recall_curve(y, risk, sample_weight=weights)
    expected = {
        "auroc": metrics.roc_auc_score(y, risk, sample_weight=weights),
        "auprc": metrics.average_precision_score(y, risk, sample_weight=weights),
        "precision_at_80_recall": precisions[recalls >= 0.8][-1],
        "c_index": concordance_index(outcomes.duration, -risk, outcomes.event),
        "brier": metrics.brier_score_loss(y, risk, sample_weight=weights),
        "calibration_slope": LogisticRegression(alpha=0, tol=1e-12).fit(logit(risk)[:, None], y, weights).coef_[0, 0],
        "observed_expected": np.average(y, weights=weights) / risk.mean(),
    }
    assert table["value"].drop("uno_c").to_dict() == pytest.approx(expected, rel=1e-6)
    assert ((table["low"] < table["value"]) & (table["value"] < table["high"])).all()


@parametrize_seeds
def test_bootstrap_counts_equal_repeating_the_rows(seed):
    outcomes, risk = simulate_patients(seed)
    rows = np.random.default_rng(seed).integers(200, size=200)
    counts, resampled = np.bincount(rows, minlength=200)[:, None].astype(float), outcomes.take(rows)
    auroc, *_ = CurveAreas(ScoreRanking(risk), outcomes.is_case).compute_areas(
        outcomes.compute_censoring_weights(counts)
    )
    assert auroc[0] == pytest.approx(
        metrics.roc_auc_score(resampled.is_case, risk[rows], sample_weight=compute_reference_weights(resampled))
    )
    c, _ = Concordance(ScoreRanking(risk), outcomes).compute_indices(counts, outcomes.compute_censoring_weights(counts))
    assert c[0] == pytest.approx(concordance_index(resampled.duration, -risk[rows], resampled.event))


def test_cluster_bootstrap_of_duplicated_rows_matches_a_naive_bootstrap():
    rng = np.random.default_rng(0)
    risk = expit(rng.normal(size=400))
    y = rng.random(400) < risk
    draws = [rng.integers(400, size=400) for _ in range(300)]
    naive_draws = {
        "auroc": [metrics.roc_auc_score(y[d], risk[d]) for d in draws],
        "calibration_slope": [
            LogisticRegression(alpha=0).fit(logit(risk[d])[:, None], y[d]).coef_[0, 0] for d in draws
        ],
    }
    copies = np.repeat(np.arange(400), 4)
    table = tabulate_metric_draws(
        bootstrap_metrics({0: [(risk[copies],) * 2]}, Outcomes(y[copies], np.zeros(1600, bool)), copies)
    )[0].set_index("metric")
    for name, values in naive_draws.items():
        assert table["high"][name] - table["low"][name] == pytest.approx(
            np.ptp(np.quantile(values, [0.025, 0.975])), rel=0.2
        )


def tabulate_predictions(outcomes, risk):
    return pd.DataFrame({"repeat": 0, "outcome": outcomes.label, "risk": risk, "weight": outcomes.weights})


@parametrize_seeds
@pytest.mark.parametrize("threshold", [0.05, 0.3, 0.55])
def test_operating_points_match_scikit_learn(seed, threshold):
    outcomes, risk = simulate_patients(seed)
    two_repeats = pd.concat([tabulate_predictions(outcomes, risk).assign(repeat=repeat) for repeat in range(2)])
    point = compute_operating_points(two_repeats, "risk", np.array([threshold])).iloc[0]
    labels, weighted = (outcomes.is_case, risk >= threshold), {"sample_weight": outcomes.weights}
    counts = metrics.confusion_matrix(*labels, **weighted).ravel()
    np.testing.assert_allclose(point[["cleared", "false_alarms", "missed", "caught"]], counts, atol=1e-9)
    expected = {
        "sensitivity": metrics.recall_score(*labels, **weighted),
        "specificity": metrics.recall_score(*labels, pos_label=0, **weighted),
        "precision": metrics.precision_score(*labels, **weighted),
        "npv": metrics.precision_score(*labels, pos_label=0, zero_division=np.nan, **weighted),
        "accuracy": metrics.accuracy_score(*labels, **weighted),
        "f1": metrics.f1_score(*labels, **weighted),
        "f2": metrics.fbeta_score(*labels, beta=2, **weighted),
    }
    assert point[list(expected)].to_dict() == pytest.approx(expected, nan_ok=True)


def test_subsampled_curve_keeps_its_endpoints_and_area():
    outcomes, risk = simulate_patients(0, 20_000)
    risk = risk + np.random.default_rng(0).uniform(0, 0.04, len(risk))
    points = compute_curve_points(tabulate_predictions(outcomes, risk), "risk")
    assert len(points) <= 601
    assert list(points["flagged"].iloc[[0, -1]]) == pytest.approx([0, 1])
    area = np.trapezoid(points["sensitivity"], 1 - points["specificity"])
    assert area == pytest.approx(
        metrics.roc_auc_score(outcomes.is_case, risk, sample_weight=outcomes.weights), abs=1e-4
    )


def test_incidence_with_competing_events_matches_aalen_johansen():
    rng = np.random.default_rng(0)
    time, cause = rng.exponential(size=150), rng.integers(0, 3, 150)
    actual = estimate_event_free_curve(Outcomes(cause == 1, cause == 2, time, 1.0))
    expected = AalenJohansenFitter(calculate_variance=False).fit(time, cause, 1).cumulative_density_
    np.testing.assert_allclose(1 - actual["event_free"], expected.iloc[:, 0], atol=1e-12)


def test_the_curves_of_repeats_are_averaged_vertically():
    outcomes, _ = simulate_patients(0, 400)
    repeats = [np.random.default_rng(seed).normal(outcomes.is_case * (1 + seed)) for seed in range(3)]
    predictions = pd.concat(
        [
            tabulate_predictions(outcomes, s).assign(repeat=repeat_index, score=s)
            for repeat_index, s in enumerate(repeats)
        ]
    )
    roc, pr = compute_averaged_curve(predictions, "roc"), compute_averaged_curve(predictions, "pr")
    mean = tabulate_metric_draws(
        bootstrap_metrics({0: [(s, np.full(400, np.nan)) for s in repeats]}, outcomes, np.arange(400))
    )[0].set_index("metric")["value"]
    assert np.trapezoid(roc["sensitivity"], 1 - roc["specificity"]) == pytest.approx(mean["auroc"], abs=2e-3)
    assert pr["precision"].mean() == pytest.approx(mean["auprc"], abs=2e-3)
    assert pr["precision"][np.isclose(pr["sensitivity"], 0.8)].item() == pytest.approx(mean["precision_at_80_recall"])


@pytest.mark.parametrize("seed", range(4))
def test_kaplan_meier_equals_aalen_johansen_without_competing_events(seed):
    rng = np.random.default_rng(seed)
    time = rng.integers(seed // 2, 40, 150).astype(float)
    event = (rng.random(150) < 0.5) | ((time == time.max()) & (seed % 2 == 1))  # so that some curves end at zero
    outcomes, error_settings = Outcomes(event, np.zeros(150, bool), time), np.geterr()
    pd.testing.assert_frame_equal(
        estimate_event_free_curve(outcomes), _estimate_aalen_johansen(outcomes), rtol=0, atol=1e-10
    )
    assert np.geterr() == error_settings


@pytest.mark.parametrize("event_rate", [0.002, 0.03, 0.6])
def test_c_matches_lifelines_at_any_event_rate(event_rate):
    rng = np.random.default_rng(0)
    score, event = rng.normal(size=5000).round(4), rng.random(5000) < event_rate
    time, unit_weights = np.ceil(rng.exponential(200 * np.exp(-score))), np.ones((5000, 1))
    outcomes = Outcomes(event, np.zeros(5000, bool), time)
    c, _ = Concordance(ScoreRanking(score), outcomes).compute_indices(unit_weights, unit_weights)
    assert c[0] == pytest.approx(concordance_index(time, -score, event), abs=1e-12)


@pytest.mark.parametrize("case_rate", [0.02, 0.5])
@pytest.mark.parametrize("decimals", [1, 6])
def test_weighted_areas_match_scikit_learn_at_any_case_rate(case_rate, decimals):
    rng = np.random.default_rng(0)
    case, weights = rng.random(1000) < case_rate, rng.exponential(size=(1000, 1))
    score = (rng.normal(size=1000) + case).round(decimals)
    auroc, auprc, _ = CurveAreas(ScoreRanking(score), case).compute_areas(weights)
    assert auroc[0] == pytest.approx(metrics.roc_auc_score(case, score, sample_weight=weights[:, 0]))
    assert auprc[0] == pytest.approx(metrics.average_precision_score(case, score, sample_weight=weights[:, 0]))


def test_rows_that_share_their_groups_counts_give_the_same_draws(monkeypatch):
    rng = np.random.default_rng(0)
    risk, duration, groups = rng.random(300).round(2), rng.integers(1, 9, 300).astype(float), rng.integers(60, size=300)
    event = rng.random(300) < risk
    outcomes = Outcomes(event, ~event, duration, 4)

    def compute_draws():
        overall = bootstrap_metrics({"m": [(risk, risk)]}, outcomes, groups, draw_count=40)["m"]
        by_horizon = bootstrap_horizon_metrics(
            {"m": [risk]}, {"m": np.array([risk / 2, risk])}, [2, 4], outcomes, groups
        )
        return np.concatenate([*overall.values(), *by_horizon.values()])

    shared = compute_draws()
    for module in ("metrics", "horizons"):
        monkeypatch.setattr(f"ehrlab.evaluation.{module}.share_weight_rows", lambda groups, is_weighted: (None, groups))
    np.testing.assert_allclose(shared, compute_draws(), rtol=1e-9)
