"""Influence-function intervals, compared with the bootstrap and with finite differences."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ehrlab.evaluation import influence, metrics
from ehrlab.evaluation.subgroups import SubgroupPartition, estimate_subgroup_metrics
from ehrlab.sampling.outcomes import Outcomes


def simulate_cohort(size, cluster_size=1):
    rng = np.random.default_rng(0)
    log_hazard = np.repeat(rng.normal(size=size // cluster_size), cluster_size)
    failure = np.ceil(np.repeat(rng.exponential(30, size // cluster_size), cluster_size) * np.exp(-log_hazard))
    censoring_time = np.ceil(rng.exponential(25, size))
    outcomes = Outcomes(failure <= censoring_time, np.zeros(size, bool), np.minimum(failure, censoring_time), 20)
    return log_hazard.round(1), expit(1.2 * log_hazard), outcomes


def test_influence_values_match_finite_differences():
    score, risk, outcomes = simulate_cohort(80)
    perturbed_weights = outcomes.compute_censoring_weights(1 + 1e-6 * np.eye(80)).T
    for metric_function, values in (
        (influence.compute_auroc_influence, score),
        (influence.compute_slope_influence, risk),
    ):
        value, influence_values = metric_function(values, outcomes.is_case, outcomes.weights)
        changes = [
            (metric_function(values, outcomes.is_case, weights)[0] - value) / 1e-6 for weights in perturbed_weights
        ]
        np.testing.assert_allclose(outcomes.add_censoring_influence(influence_values), changes, atol=1e-4)


@pytest.mark.parametrize(("cluster_size", "prevalence"), [(1, None), (3, None), (1, 0.05)])
def test_influence_intervals_match_the_bootstrap(cluster_size, prevalence):
    (score, risk, outcomes), groups = simulate_cohort(900, cluster_size), np.arange(900) // cluster_size
    repeats = [(score, risk), (score.round(), risk**1.2)]
    actual = estimate_subgroup_metrics(
        repeats, SubgroupPartition(outcomes, groups, pd.Categorical(["all"] * 900), prevalence)
    )
    expected = metrics.tabulate_metric_draws(
        metrics.bootstrap_metrics({"": repeats}, outcomes, groups, prevalence=prevalence)
    )[""]
    merged = actual.merge(expected, on="metric")
    assert len(merged) == 3
    np.testing.assert_allclose(merged["value_x"], merged["value_y"], rtol=1e-6)
    for limit in ("low", "high"):
        assert (
            (merged[f"{limit}_x"] - merged[f"{limit}_y"]).abs() < 0.1 * (merged["high_y"] - merged["low_y"])
        ).all(), merged


def test_independent_subgroups_have_the_same_intervals_with_and_without_a_reference():
    score, risk, outcomes = simulate_cohort(600, 1)
    partition = SubgroupPartition(outcomes, np.arange(600), pd.Categorical(["a", "b"] * 300))
    actual, expected = (estimate_subgroup_metrics([(score, risk)], partition, reference=name) for name in (None, "a"))
    assert partition.has_independent_estimates
    pd.testing.assert_frame_equal(actual.drop(columns="correlation"), expected.drop(columns="correlation"))
    assert expected.query("subgroup == 'b'")["correlation"].dropna().tolist() == [0, 0, 0]
