"""Stacking: early stopping of each base model on held-out rows, and a logistic regression on their outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from ehrlab.core.arrays import Floats
from ehrlab.core.schema import FINITE, FiniteArray, Instance, ListOf
from ehrlab.models.ensemble.losses import LogLoss, LossFunction
from ehrlab.models.model_selection import cross_validate_path
from ehrlab.storage import register_serializable

# a prior SD of 0.14 on each weight: the members are so correlated that unpenalized weights would be noise
WEIGHT_SHRINKAGE = 50.0


class StackMember(Protocol):
    """A fitted base model of a ``StackedEnsemble``."""

    def predict_raw(self, X: Floats) -> Floats:
        """Return each row's log-odds or log cumulative hazard, bit for bit the same in any batch."""

    def compute_attributions(self, X: Floats, background: Floats) -> Floats:
        """Attribute each row's output, minus the mean output over ``background``, to the columns."""


# takes X, a loss and a seed, and yields increasingly flexible models
ModelPath = Callable[[Floats, Any, int], Iterator[StackMember]]


# takes the same and a test matrix, and yields each of those models' raw predictions for it
OutputPath = Callable[[Floats, Any, int, Floats], Iterator[Floats]]


class BaseLearner(NamedTuple):
    iter_models: ModelPath
    iter_outputs: OutputPath


class LabeledData(NamedTuple):
    X: Floats
    loss_function: LossFunction


class FittedMembers(NamedTuple):
    members: dict[str, StackMember]  # by name
    outputs: Floats  # out of fold, with a column for each member


@register_serializable(
    "classifier.blend",
    members=ListOf(Instance("blend-member.*", features="features"), "members"),
    weights=FiniteArray("members"),
    intercept=FINITE,
)
@dataclass(frozen=True, eq=False)
class StackedEnsemble:
    """Log-odds that are a weighted sum of the raw predictions of ``members``."""

    members: list[StackMember]
    weights: Floats
    intercept: float

    def decision_function(self, X: Floats) -> Floats:
        terms = (weight * member.predict_raw(X) for weight, member in zip(self.weights, self.members, strict=True))
        return sum(terms, np.full(len(X), self.intercept))

    def predict_proba(self, X: Floats) -> Floats:
        log_odds = self.decision_function(X)
        return expit(np.column_stack([-log_odds, log_odds]))

    def shap_values(self, X: Floats, background: Floats) -> tuple[Floats, float]:
        pairs = zip(self.weights, self.members, strict=True)
        values = sum(
            (weight * member.compute_attributions(X, background) for weight, member in pairs), np.zeros(X.shape)
        )
        return values, float(self.decision_function(background).mean())


def fit_with_early_stopping(
    learner: BaseLearner, full_data: LabeledData, splits: Sequence[tuple[LabeledData, LabeledData]], seed: int
) -> tuple[StackMember, list[Floats]]:
    """Follow the path of ``learner`` while the held-out loss decreases, then refit to that point on ``full_data``.

    Each of ``splits`` is a (training, test) pair. Return the refitted model, and each split's test predictions.
    """

    def score_outputs(outputs: Sequence[Floats]) -> tuple[float, list[Floats]]:
        pairs = zip(outputs, splits, strict=True)
        return sum(test.loss_function.compute_derivatives(output).loss for output, (_, test) in pairs), list(outputs)

    def should_stop(scores: Sequence[tuple[float, list[Floats]]]) -> bool:
        return len(scores) > 1 and not scores[-1][0] < scores[-2][0]  # a NaN loss also stops the search

    paths = [learner.iter_outputs(*training, seed, test.X) for training, test in splits]
    scores = cross_validate_path(paths, score_outputs, should_stop)
    best_index = len(scores) - (2 if should_stop(scores) else 1)
    return next(islice(learner.iter_models(*full_data, seed), best_index, None)), scores[best_index][1]


def fit_stacking_weights(
    outputs: Floats, loss_function: LogLoss, shrinkage: float = WEIGHT_SHRINKAGE
) -> tuple[Floats, float]:
    """Fit a logistic regression to the held-out ``outputs``, with non-negative weights shrunk toward equality."""
    count, mean = outputs.shape[1], outputs.mean(axis=0)
    centered = outputs - mean

    def compute_objective(beta: Floats) -> tuple[float, Floats]:
        (loss, residuals, _), deviations = (
            loss_function.compute_derivatives(beta[0] + centered @ beta[1:]),
            beta[1:] - 1 / count,
        )
        gradient = np.append(-residuals.sum(), shrinkage * deviations - residuals @ centered)
        return loss + shrinkage * float(deviations @ deviations) / 2, gradient

    start, bounds = (
        np.append(loss_function.initial_prediction, np.full(count, 1 / count)),
        [(None, None), *[(0, None)] * count],
    )
    beta = minimize(compute_objective, start, method="L-BFGS-B", jac=True, bounds=bounds).x
    return beta[1:], float(beta[0] - mean @ beta[1:])
