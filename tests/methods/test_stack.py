"""The stacked model's features, members and blend, against simple reference computations."""

from dataclasses import replace
from itertools import islice, permutations

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime
from scipy.special import expit
from scipy.stats import norm, rankdata
from sklearn.metrics import roc_auc_score
from support.cohorts import BINARY, SURVIVAL, make_synthetic_cohort, write_study
from support.diagnostics import get_messages

from ehrlab import storage
from ehrlab.data.cohort import read_cohort
from ehrlab.evaluation.shap_values import estimate_shapley_values
from ehrlab.features.code_vocabulary import CodeVocabulary
from ehrlab.features.preprocessing import NormalScoreTransformer
from ehrlab.features.tabular import IntegerLevelFeatures, TableFeatures
from ehrlab.features.temporal_summaries import TemporalSummaryFeatures
from ehrlab.methods.stack import training as stack
from ehrlab.methods.stack.config import StackConfig
from ehrlab.models.ensemble.dropout_mlp import iter_network_outputs, iter_network_path
from ehrlab.models.ensemble.gradient_boosting import iter_boosting_outputs, iter_boosting_path
from ehrlab.models.ensemble.lbfgs import minimize_convex
from ehrlab.models.ensemble.losses import CoxPartialLikelihoodLoss, LogLoss
from ehrlab.models.ensemble.piecewise_linear import PENALTY_STRENGTHS, iter_regression_outputs, iter_regression_path
from ehrlab.models.ensemble.stacking import StackedEnsemble, fit_stacking_weights
from ehrlab.sampling.outcomes import Outcomes
from ehrlab.sampling.selection import select_sample

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 4)).clip(-2.6, 2.6).astype(np.float32)
TRUTH = X[:, 0] + np.abs(X[:, 1]) + X[:, 0] * X[:, 2] - 1.5
TARGET = LogLoss(RNG.random(len(X)) < expit(TRUTH), np.ones(len(X)))


def build_sample(directory, patients, events, *settings):
    study = write_study(directory, patients, events, *settings, {"methods": [{"name": "stack"}]})
    return select_sample(read_cohort(study.data, study.directory), study).sample


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    patients, events = make_synthetic_cohort(400)
    return build_sample(
        tmp_path_factory.mktemp("study"), patients.assign(ward=np.arange(400) % 3 + 1), events, SURVIVAL
    )


@pytest.fixture(scope="module")
def members():
    paths = ((iter_boosting_path, 6), (iter_regression_path, 8), (iter_network_path, 7))
    return [next(islice(path(X, TARGET, 0), step, None)) for path, step in paths]


def test_timing_features_match_a_table_worked_by_hand(tmp_path):
    rows = [
        (10, "lab", 4),
        (30, "lab", 8),
        (60, "lab", 1),
        (80, "lab", 3),
        (90, "lab", 5),
        (40, "dx", 1),
        (95, "dx", 0),
    ]
    patients = make_synthetic_cohort()[0]
    events = pd.DataFrame(rows, columns=["time", "code", "value"]).assign(patient_id=patients["patient_id"][0])
    events.loc[len(events)] = [20, "lab", 7, patients["patient_id"][1]]
    sample = build_sample(tmp_path, patients, events, BINARY)
    block = TemporalSummaryFeatures(CodeVocabulary.fit(sample), 100)
    table = pd.DataFrame(block.extract_values(sample), columns=[feature.name for feature in block.features])
    assert table.iloc[0].to_dict() == {
        "dx (time since last)": 60, "dx (count, last quarter)": 0,
        "lab (time since last)": 10, "lab (count, last quarter)": 2, "lab (first)": 4, "lab (last minus first)": 1,
        "lab (median)": 4, "lab (total)": 21, "lab (mean, first half)": 6, "lab (mean, last quarter)": 4,
        "lab (lowest, last half)": 1, "lab (highest, last half)": 5,
    }  # fmt: skip
    assert table.filter(like="lab").iloc[1].tolist() == [80, 0, 7, 0, 7, 7, 7, 7, 7, 7]
    np.testing.assert_array_equal(table.filter(like="lab").iloc[2], [100, 0, *[np.nan] * 8])


def test_normal_scores_follow_ranks_whatever_the_skew_or_typing_errors():
    values = np.column_stack([np.exp(3 * X[:, 0]), X[:, 1] > 1.5, np.ones(len(X)), np.full(len(X), np.nan)])
    values[0, 0] = 1e30
    step = NormalScoreTransformer.fit(values, column_scales=np.ones(4))
    expected = norm.ppf((rankdata(values[:, :3], axis=0) - 0.5) / len(X)).clip(-2.6, 2.6)
    np.testing.assert_allclose(step.transform(values)[:, :3], expected, atol=0.08)
    np.testing.assert_allclose(step.transform(np.array([[np.nan] * 4, [-5, np.nan, 9, 9]])), [[0] * 4, [-2.6, 0, 0, 0]])


def test_a_column_with_few_integers_is_also_encoded_as_levels(sample):
    block = IntegerLevelFeatures.fit(sample, TableFeatures.fit(sample))
    assert [feature.name for feature in block.features] == ["ward = 1", "ward = 2", "ward = 3"]
    assert (block.extract_values(sample).sum(axis=1) == 1).all()


@pytest.mark.parametrize("timed", [False, True])
def test_residuals_are_minus_the_gradient_of_the_loss(timed):
    event, output = TARGET.case[:40], TRUTH[:40].astype(float)
    target = (
        CoxPartialLikelihoodLoss(np.ceil(np.abs(X[:40, 3]) * 3), event, 2)
        if timed
        else LogLoss(event, np.arange(40) % 3)
    )
    np.testing.assert_allclose(
        target.compute_derivatives(output).residuals,
        -approx_fprime(output, lambda f: target.compute_derivatives(f).loss),
        atol=1e-4,
    )


def test_log_loss_matches_library_functions_at_any_log_odds():
    output = np.append(np.linspace(-40, 40, 997), [-1e4, 0, 1e4])
    case, weights = TARGET.case[:1000], np.arange(1000) % 3
    loss, residuals, hessians = LogLoss(case, weights).compute_derivatives(output)
    assert loss == pytest.approx(weights @ (np.logaddexp(0, output) - case * output), rel=1e-12)
    np.testing.assert_allclose(residuals, weights * (case - expit(output)), atol=1e-12)
    np.testing.assert_allclose(hessians, weights * expit(output) * expit(-output), atol=1e-12)


def test_lbfgs_solves_an_ill_conditioned_quadratic():
    scaled = X[:50].astype(float) * [1, 10, 100, 0.3]
    gram, target = scaled.T @ scaled, np.arange(4.0)
    solution = minimize_convex(
        lambda x: (x @ gram @ x / 2 - target @ x, gram @ x - target), np.zeros(4), tolerance=1e-14
    )
    np.testing.assert_allclose(solution, np.linalg.solve(gram, target), atol=1e-6)


@pytest.mark.parametrize(
    ("iter_models", "iter_outputs"),
    [
        (iter_boosting_path, iter_boosting_outputs),
        (iter_regression_path, iter_regression_outputs),
        (iter_network_path, iter_network_outputs),
    ],
)
def test_held_out_outputs_equal_the_predictions_of_the_models(iter_models, iter_outputs):
    loss, X_test = LogLoss(TARGET.case[:300], np.ones(300)), 1.5 * X[300:400]
    expected = [model.predict_raw(X_test) for model in islice(iter_models(X[:300], loss, 0), 3)]
    np.testing.assert_allclose(list(islice(iter_outputs(X[:300], loss, 0, X_test), 3)), expected, atol=1e-5)


def test_trees_and_network_find_an_interaction_that_the_regression_cannot(members):
    trees, regression, network = (np.abs(expit(member.predict_raw(X)) - expit(TRUTH)).mean() for member in members)
    assert trees < 0.05
    assert trees < regression
    assert network < regression


def test_the_regression_reaches_the_minimum_of_its_stated_objective(members):
    beta, residuals = (
        np.append(members[1].slopes, members[1].absolute_slopes),
        TARGET.compute_derivatives(members[1].predict_raw(X)).residuals,
    )
    penalty = PENALTY_STRENGTHS[8] * TARGET.event_count**0.5
    np.testing.assert_allclose(residuals @ np.hstack([X, np.abs(X)]), penalty * beta / np.hypot(beta, 0.01), atol=2)


def test_shap_of_trees_and_regression_matches_exact_shapley_values(members):
    orders = np.array(list(permutations(range(4))))
    for member in members[:2]:
        exact = [estimate_shapley_values(member.predict_raw, X[:5], row, orders) for row in X[5:8]]
        np.testing.assert_allclose(member.compute_attributions(X[:5], X[5:8]), np.mean(exact, axis=0), atol=1e-6)


def test_blend_shap_is_additive_and_reloaded_predictions_are_batch_invariant(members, tmp_path):
    blend = StackedEnsemble(members, np.array([0.5, 0.2, 0.4]), -0.3)
    values, base = blend.shap_values(X[:50], X[40:72])
    np.testing.assert_allclose(base + values.sum(axis=1), blend.decision_function(X[:50]), atol=1e-9)
    with (tmp_path / "model").open("w+b") as file:
        storage.save(blend, file)
        file.seek(0)
        reopened = storage.load(file, name="model")
    single_row_predictions = np.vstack([reopened.predict_proba(X[[row]]) for row in range(50)])
    np.testing.assert_array_equal(single_row_predictions, blend.predict_proba(X)[:50])


def test_a_misleading_member_gets_zero_weight():
    weights, intercept = fit_stacking_weights(np.column_stack([TRUTH, X[:, 3] * 2 - TRUTH]).astype(float), TARGET)
    np.testing.assert_allclose([*weights, intercept], [1, 0, 0], atol=0.12)


def test_a_sample_of_a_large_cohort_keeps_its_cases_and_its_risk(sample, monkeypatch):
    monkeypatch.setattr(stack, "MAX_SMALL_ROW_COUNT", 100)
    monkeypatch.setattr(stack, "choose_row_count", lambda _: 200)
    outcomes = Outcomes(np.arange(len(sample)) % 5 == 0, np.zeros(len(sample), bool))
    predictor, scores = stack.fit_scored(replace(sample, outcomes=outcomes), StackConfig(), 0)
    assert np.isfinite(scores).sum() == 200
    assert np.isfinite(scores[outcomes.is_case]).all()
    assert predictor.score(sample).mean() == pytest.approx(0.2, abs=0.03)
    assert "200 patients" in get_messages(predictor)["stack-rows-capped"]


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("case_count", [1, 2])
@pytest.mark.parametrize("timed", [False, True])
def test_inner_folds_without_a_case_still_give_scores(sample, case_count, timed):
    small_sample = sample.take(np.arange(len(sample)) < 12)
    event = np.arange(12) < case_count
    outcomes = Outcomes(event, np.zeros(12, bool), *([np.where(event, 1.0, 9), 5] if timed else []))
    predictor, scores = stack.fit_scored(replace(small_sample, outcomes=outcomes), StackConfig(), 0)
    assert np.isfinite(scores).all()
    assert np.isfinite(predictor.score(sample)).all()


def test_normal_scores_equal_numpy_interpolation_and_missing_values_take_their_own_score():
    values = np.column_stack([X[:, 0], X[:, 1].round(), np.maximum(X[:, 2], 0), np.minimum(X[:, 3], 0)]).astype(float)
    step = replace(NormalScoreTransformer.fit(values, column_scales=np.ones(4)), missing_scores=np.full(4, -3.0))
    values = np.vstack([values[:300], 1.7 * values[:300], np.outer([np.inf, -np.inf, np.nan], np.ones(4))])
    expected = np.column_stack(list(map(np.interp, values.T, step.knots, step.scores, strict=True)))
    np.testing.assert_allclose(step.transform(values), np.nan_to_num(expected, nan=-3), atol=1e-6)


def test_bagged_members_learn_from_times_to_event(sample, monkeypatch):
    monkeypatch.setattr(stack, "MAX_SMALL_ROW_COUNT", 100)
    _, scores = stack.fit_scored(sample, StackConfig(), 0)
    assert roc_auc_score(sample.outcomes.is_case, scores, sample_weight=sample.outcomes.weights) > 0.75
