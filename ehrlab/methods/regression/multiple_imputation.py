"""Multiple imputation that is compatible with the regression, so it attenuates no spline or interaction.

This is the method of Bartlett et al., "Multiple imputation of covariates by fully conditional specification:
Accommodating the substantive model", with predictive mean matching as the model of each covariate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg
from scipy.spatial import KDTree

from ehrlab.core.arrays import Floats, Ints
from ehrlab.features.preprocessing import Standardizer
from ehrlab.methods.regression.basis import TermBasis
from ehrlab.methods.regression.estimation import build_likelihood
from ehrlab.methods.regression.fitted_model import FittedRegression
from ehrlab.methods.regression.imputation import list_sibling_columns, solve_ridge
from ehrlab.models.linear.newton_solver import maximize_likelihood
from ehrlab.models.linear.partial_likelihood import PartialLikelihood
from ehrlab.models.matrix_operations import standardize_columns

DONOR_COUNT = 10
_MAX_REGRESSORS = 30  # other covariate columns in one covariate's model: the most correlated
_MATCHING_RIDGE = 0.1  # in units of rows
_OUTCOME_RIDGE = 0.01  # a vague prior, under which every completed sample has a finite estimate
_MAX_AUTOCORRELATION = 0.05  # between consecutive imputations
_SWEEP_LIMITS = (3, 12)  # between consecutive imputations
_MAX_STEPS_PER_IMPUTATION = 100  # covariate updates, unless the fewest sweeps take more


@dataclass
class _OutcomeDraw:
    """A posterior draw of one cause's model."""

    coefficients: Floats
    predictor: Floats  # each row's linear predictor, which follows its imputed values
    events: Floats
    baseline_hazards: Floats | None  # cumulative, at each row's time; None for a logistic model
    mode: Floats  # of the posterior, on standardized columns

    @classmethod
    def from_posterior(cls, X: Floats, y: Floats, rng: np.random.Generator, start: Floats | None) -> Self:
        """Draw from the normal approximation. ``start`` is the ``mode`` of an earlier draw, if there is one."""
        scaled, _, sd = standardize_columns(X)
        likelihood = build_likelihood(scaled, y)
        beta = mode = maximize_likelihood(likelihood, _OUTCOME_RIDGE, start=start).beta
        factor = linalg.cholesky(likelihood.compute_information(beta) + _OUTCOME_RIDGE * np.eye(len(beta)))
        beta = beta + linalg.solve_triangular(factor, rng.normal(size=len(beta)))
        if not isinstance(likelihood, PartialLikelihood):
            return cls(beta[1:] / sd, likelihood.X @ beta, y, None, mode)
        hazards = np.append(0, likelihood.evaluate_coefficients(beta).compute_baseline_hazard())
        return cls(beta / sd, scaled @ beta, y[:, 1], hazards[likelihood.risk_sets.times_at_risk], mode)

    def compute_log_likelihoods(self, rows: Ints, changes: Floats) -> Floats:
        """Return the log-likelihood of ``rows`` under each column of ``changes`` to their linear predictors."""
        predictor = np.minimum(self.predictor[rows, None] + changes, 500)
        if self.baseline_hazards is None:
            return self.events[rows, None] * predictor - np.logaddexp(0, predictor)
        return self.events[rows, None] * predictor - self.baseline_hazards[rows, None] * np.exp(predictor)


@dataclass(frozen=True)
class _IncompleteCovariate:
    """Columns that are missing together in ``rows``, and the part of the basis that depends on them."""

    columns: Ints
    rows: Ints
    regressor_columns: Ints
    product_indices: Ints
    basis: TermBasis  # of those products, on ``basis_columns``
    basis_columns: Ints

    @classmethod
    def from_columns(cls, columns: Ints, rows: Ints, basis: TermBasis, correlations: Floats) -> Self:
        ranking, target_indices = np.argsort(-correlations[columns].max(axis=0), kind="stable"), set(columns.tolist())
        products = {
            index: product for index, product in enumerate(basis.products) if target_indices & dict(product).keys()
        }
        used_indices = sorted(target_indices.union(*map(dict, products.values())))
        partial_basis = TermBasis(
            [basis.knots[index] for index in used_indices],
            [[(used_indices.index(index), degree) for index, degree in product] for product in products.values()],
        )
        regressor_columns = ranking[~np.isin(ranking, columns)][:_MAX_REGRESSORS]
        return cls(
            columns, rows, regressor_columns, np.array(list(products), int), partial_basis, np.array(used_indices)
        )

    def draw_candidates(self, scaled: Floats, rng: np.random.Generator) -> Ints:
        """Return, for each of ``rows``, itself and the rows of a bootstrap sample with the nearest predicted values."""
        pool, regressor_count = rng.integers(len(scaled), size=len(scaled)), len(self.regressor_columns) + 1
        # The regressors, the intercept's column and the targets, transposed.
        values = scaled.T[np.concatenate([self.regressor_columns, [0], self.columns])]
        values[regressor_count - 1] = 1
        weighted = values * np.sqrt(np.bincount(pool, minlength=len(pool)))
        gram, products = np.hsplit((weighted @ weighted.T)[:regressor_count], [regressor_count])
        predictions = values[:regressor_count].T @ solve_ridge(gram, products, _MATCHING_RIDGE)
        # The jitter breaks ties at random. Without it, rows with equal predictions would all share the same donors.
        donor_points, query_points = (rng.normal(predictions[rows], 1e-6) for rows in (pool, self.rows))
        return np.column_stack([self.rows, pool[find_nearest(donor_points, query_points, min(DONOR_COUNT, len(pool)))]])

    def select_donors(
        self, candidates: Ints, filled: Floats, draws: Sequence[_OutcomeDraw], rng: np.random.Generator
    ) -> Ints:
        """Select one of each row's ``candidates`` in proportion to the likelihood of its outcome. Update ``draws``."""
        trials = filled[np.ix_(self.rows.repeat(candidates.shape[1]), self.basis_columns)]
        trials[:, np.isin(self.basis_columns, self.columns)] = filled[np.ix_(candidates.ravel(), self.columns)]
        terms = self.basis.expand_columns(trials)
        parts = [(terms @ draw.coefficients[self.product_indices]).reshape(candidates.shape) for draw in draws]
        changes = [part - part[:, :1] for part in parts]
        log_weights = sum(
            draw.compute_log_likelihoods(self.rows, change) for draw, change in zip(draws, changes, strict=True)
        )
        selected = np.arange(len(self.rows)), np.argmax(log_weights + rng.gumbel(size=candidates.shape), axis=1)
        for draw, change in zip(draws, changes, strict=True):
            draw.predictor[self.rows] += change[selected]
        return candidates[selected]


def find_nearest(points: Floats, queries: Floats, count: int) -> Ints:
    """Return the indices of the ``count`` nearest ``points`` to each of ``queries``, nearest first."""
    if points.shape[1] > 1 or len(points) < 2 * count:
        return KDTree(points).query(queries, range(1, count + 1))[1]
    order = np.argsort(points[:, 0])  # much faster than building a tree
    values = points[order, 0]
    starts = np.clip(np.searchsorted(values, queries) - count, 0, len(points) - 2 * count)
    return order[starts + np.argsort(np.abs(values[starts + np.arange(2 * count)] - queries))[:, :count]]


def iter_imputations(
    fitted: FittedRegression, matrix: Floats, targets: Sequence[Floats], *, imputation_count: int, seed: int
) -> Iterator[Floats]:
    """Yield completed copies of the covariates' ``matrix`` from a Markov chain. ``targets`` has each cause's y."""
    rng, missing_mask = np.random.default_rng(seed), np.isnan(matrix)
    filled = fitted.clipping.transform(fitted.imputer.transform(matrix))
    limits = fitted.imputer.winsorizer
    scaler = Standardizer.fit(limits.transform(filled))
    scaled = np.asfortranarray(scaler.transform(limits.transform(filled)))  # it is read by column
    correlations, covariates = np.abs(scaled.T @ scaled), []
    for columns in list_sibling_columns(fitted.block, missing_mask):
        if 0 < len(rows := np.flatnonzero(missing_mask[:, columns[0]])) < len(matrix):
            covariates.append(_IncompleteCovariate.from_columns(columns, rows, fitted.basis, correlations))

    def copy_values(covariate: _IncompleteCovariate, donors: Ints) -> None:
        for values in (filled, scaled):
            values[np.ix_(covariate.rows, covariate.columns)] = values[np.ix_(donors, covariate.columns)]

    for covariate in covariates:
        copy_values(covariate, rng.choice(np.delete(np.arange(len(matrix)), covariate.rows), len(covariate.rows)))
    # The autocorrelation of one sweep is about the largest fraction of missing values.
    sweep_count = np.log(_MAX_AUTOCORRELATION) / np.log(max(len(item.rows) for item in covariates) / len(matrix))
    sweep_count = int(np.clip(min(np.ceil(sweep_count), _MAX_STEPS_PER_IMPUTATION // len(covariates)), *_SWEEP_LIMITS))
    modes: Sequence[Floats | None] = [None] * len(targets)
    for index in range(-2, imputation_count):  # the first two are the burn-in
        for _ in range(sweep_count):
            X = fitted.basis.expand_columns(filled)
            draws = [_OutcomeDraw.from_posterior(X, y, rng, mode) for y, mode in zip(targets, modes, strict=True)]
            modes = [draw.mode for draw in draws]
            for covariate in covariates:
                copy_values(
                    covariate, covariate.select_donors(covariate.draw_candidates(scaled, rng), filled, draws, rng)
                )
        if index >= 0:
            yield filled.copy()
