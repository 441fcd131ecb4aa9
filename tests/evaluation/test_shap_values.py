import itertools

import numpy as np
import pytest
import shap

from ehrlab.evaluation.feature_importance import select_leading_variables, tabulate_shap_values
from ehrlab.evaluation.shap_values import (
    Attribution,
    _estimate_grouped_shapley_values,
    _estimate_incidence_values,
    _estimate_wide_psdf_values,
    draw_antithetic_permutations,
    estimate_shapley_values,
)
from ehrlab.features.pipeline import Feature
from ehrlab.models import CoxModel, PsDF
from ehrlab.models.competing_risks import CumulativeIncidence

ROWS, REFERENCE = np.random.default_rng(0).integers(0, 3, (12, 4)).astype(float), np.ones(4)


def compute_exact_shap_values(function):
    return shap.explainers.Exact(function, shap.maskers.Independent(REFERENCE[None]))(ROWS, silent=True).values


def test_all_permutations_give_exact_shap_values():
    def predict(X):
        return np.tanh(X[:, 0] * X[:, 1] * X[:, 2] - X[:, 3])

    permutations = np.array(list(itertools.permutations(range(4))))
    np.testing.assert_allclose(
        estimate_shapley_values(predict, ROWS, REFERENCE, permutations), compute_exact_shap_values(predict), atol=1e-12
    )


def test_one_antithetic_pair_is_exact_for_pairwise_interactions():
    def predict(X):
        return X[:, 0] * X[:, 1] - X[:, 1] * X[:, 3] ** 2 + X[:, 2]

    np.testing.assert_allclose(
        estimate_shapley_values(predict, ROWS, REFERENCE, draw_antithetic_permutations(4, 1, 0)),
        compute_exact_shap_values(predict),
        atol=1e-12,
    )


@pytest.mark.parametrize("scale", [1, 0])
@pytest.mark.parametrize("ranking", ["features", "variables"])
def test_the_leading_variables_keep_the_top_of_both_rankings(ranking, scale):
    features = [Feature(f"x{index // 3}", f" ({index % 3})", "d") for index in range(300)]
    shap, ids = scale * np.random.default_rng(0).normal(size=(4, 300)), np.array([*"abcd"])
    full = Attribution(features, shap, shap, 0.0, "score")
    leading = select_leading_variables(full, 10)
    expected, actual = (
        getattr(tabulate_shap_values([(ids, item)]), ranking).head(10).query("importance > 0")["feature"].tolist()
        for item in (full, leading)
    )
    assert len(leading.features) <= 60
    assert actual == expected


@pytest.mark.parametrize(("domain_count", "weighting"), [(1, "equal"), (3, "equal"), (3, "learned")])
def test_incremental_psdf_values_equal_those_of_whole_coalitions(domain_count, weighting, monkeypatch):
    monkeypatch.setattr("ehrlab.models.psdf.estimator._PATH_BATCH_SIZE", 7)
    monkeypatch.setattr("ehrlab.models.psdf.estimator._PATH_BATCH_CELLS", 0)
    rng, y = np.random.default_rng(0), np.arange(64) % 2
    X = (rng.normal(size=(64, 24)) + 0.4 * y[:, None]).round()
    model = PsDF(np.arange(24) % domain_count, weighting, rank=8, thin=True).fit(X[:60], y[:60])
    actual, _ = _estimate_wide_psdf_values(model, X[60:], X[60], 0)
    expected = estimate_shapley_values(model.decision_function, X[60:], X[60], draw_antithetic_permutations(24, 2, 0))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_incremental_incidence_values_equal_those_of_whole_coalitions():
    rng, feature_indices = np.random.default_rng(0), np.array([0, 1, 1, 2, 3, 3])
    X, causes = rng.normal(size=(90, 6)).round(), np.arange(90) % 3
    durations = rng.exponential(np.exp(-X[:, 0] * (causes == 1) - X[:, 1]))
    models = [CoxModel().fit(X, np.column_stack([durations, causes == cause])) for cause in (1, 2)]
    model = CumulativeIncidence(*models, np.sort(durations[causes > 0]))
    expected = _estimate_grouped_shapley_values(
        lambda X: model.event_probability(X, 1), X[:9], X[0], feature_indices, 0
    )
    np.testing.assert_allclose(
        _estimate_incidence_values(model, X[:9], X[0], 1, feature_indices, 0), expected, atol=1e-12
    )
