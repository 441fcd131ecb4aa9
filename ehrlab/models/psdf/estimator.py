"""The PsDF classifier: patient similarity based on domain fusion."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ehrlab.core.arrays import Bools, Floats, Ints, make_batch_slices
from ehrlab.core.schema import (
    ESTIMATOR_FIELDS,
    AnyValue,
    Array,
    BoolArray,
    FloatArray,
    IndexArray,
    Instance,
    Integer,
    ListOf,
    Sizes,
    check_invariant,
    make_choice_validator,
)
from ehrlab.models.linear.logistic import LogisticModel
from ehrlab.models.psdf.network_fusion import fuse_networks
from ehrlab.models.psdf.products import multiply_rows
from ehrlab.models.psdf.similarity_network import SimilarityNetwork
from ehrlab.models.psdf.unique_rows import find_unique_rows
from ehrlab.models.psdf.welch import compute_low_rank_welch_t, compute_welch_t
from ehrlab.models.reference_panel import compute_sampling_weights, sample_reference_panel
from ehrlab.storage import register_serializable

_BAND_COUNT = 20  # per class, in the summary of the fused network
_BATCH_SIZE = 256  # rows scored at a time
_PATH_BATCH_SIZE, _PATH_BATCH_CELLS = 1024, 250_000  # steps of a path scored at a time: more for a small panel
_RIDGE_PENALTY = 1e-6  # keeps the final regression finite when the t-scores separate the classes


@register_serializable(
    "classifier.psdf",
    **ESTIMATOR_FIELDS,
    **dict.fromkeys(("domains", "mu", "neighbours", "panel", "rank", "thin", "random_state"), AnyValue()),
    weighting=make_choice_validator("equal", "learned"),
    classes_=Array(2),
    training_t_scores_=FloatArray("rows", "t_scores"),
    panel_=IndexArray("panel", into="rows", allow_empty=False),
    cases_=Integer(minimum=1),
    domains_=ListOf(AnyValue(), "domains"),
    networks_=ListOf(Instance("similarity-network", features="features", panel="panel"), "domains"),
    projections_=ListOf(Instance("similarity-projection", panel="panel")),
    overview_=FloatArray("bands", "bands"),
    overview_cases_=BoolArray("bands"),
    regression_=Instance("classifier.logistic", features="t_scores"),
)
class PsDF(ClassifierMixin, BaseEstimator):
    """Classify patients by how much more similar they are to the training cases than to the controls.

    Each domain gives a similarity network, and the networks are fused by cross-diffusion. A patient's t-score is
    Welch's t of their fused similarities to cases against those to controls, and a logistic regression maps it to a
    probability. With one domain, its affinities are used without fusion.

    Parameters
    ----------
    domains
        The domain of each column. By default all columns form one domain.
    weighting
        "equal" regresses on one t-score of the summed similarities, and "learned" on one t-score per domain.
    mu
        The bandwidth factor of the affinity kernel.
    neighbours
        K, the number of nearest neighbors. The default is half the network.
    panel
        The maximum size of the network. Cost is cubic in that size, so more rows are subsampled at random.
    rank
        The rank of each network in the fusion. The default gives t-scores within about 0.001 of the exact ones, which
        require the panel's size.
    thin
        Also use that rank for prediction, which is several times faster and makes the model far smaller. Mean
        similarities stay exact, and their variances are slightly underestimated.
    random_state
        Seeds the sampling of the panel.
    """

    def __init__(
        self,
        domains: Sequence[Hashable] | None = None,
        weighting: str = "equal",
        *,
        mu: float = 0.5,
        neighbours: int | None = None,
        panel: int = 3000,
        rank: int = 48,
        thin: bool = False,
        random_state: int | None = 0,
    ) -> None:
        self.domains = domains
        self.weighting = weighting
        self.mu = mu
        self.neighbours = neighbours
        self.panel = panel
        self.rank = rank
        self.thin = thin
        self.random_state = random_state

    def fit(self, X: Floats, y: Ints, sample_weight: Floats | None = None) -> Self:
        """Build and fuse the networks, and fit the final regression.

        Parameters
        ----------
        X
            A dense matrix without missing values.
        y
            Labels of two classes. The second in sorted order is the case.
        sample_weight
            Used only in the final regression.

        Returns
        -------
        The fitted estimator.
        """
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, y = np.unique(y, return_inverse=True)
        domains: list[Hashable] = [0] * X.shape[1] if self.domains is None else list(self.domains)
        if len(self.classes_) != 2:
            raise ValueError(f"y must have two classes; got {len(self.classes_)}.")
        if len(domains) != X.shape[1]:
            raise ValueError(f"domains must have one name for each of the {X.shape[1]} columns; got {len(domains)}.")
        if self.weighting not in ("equal", "learned"):
            raise ValueError(f'weighting must be "equal" or "learned"; got {self.weighting!r}.')
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, np.float64)

        self.panel_ = sample_reference_panel(y, self.panel, self.random_state)
        X, panel_y = X[self.panel_], y[self.panel_]
        self.cases_ = int(panel_y.sum())
        t_scores = self._fit_networks(X, domains)
        self.training_t_scores_ = np.full((len(y), t_scores.shape[1]), np.nan)
        self.training_t_scores_[self.panel_] = t_scores
        self.regression_ = self._fit_regression(t_scores, panel_y, compute_sampling_weights(self.panel_, y, weights))
        return self

    def refit_regression(self, X: Floats, y: Ints, sample_weight: Floats) -> None:
        """Refit the final regression on rows outside the panel. ``y`` is 1 for a case and 0 for a control.

        A mean-matched panel requires this: leaving a member out moves its class mean away from it, so the members'
        t-scores understate the signal and can reverse it. ``training_t_scores_`` is shifted to the new class means.
        """
        t_scores = self.compute_t_scores(X)
        self.regression_ = self._fit_regression(t_scores, y, sample_weight)
        for label, rows in zip((1, 0), np.split(self.panel_, [self.cases_]), strict=True):
            self.training_t_scores_[rows] += t_scores[y == label].mean(axis=0) - self.training_t_scores_[rows].mean(0)

    def _fit_regression(self, t_scores: Floats, y: Ints, weights: Floats) -> LogisticModel:
        """Fit the final regression, dropping domains until no learned weight is negative.

        Leave-one-out makes a case slightly less similar to the cases. Among rows that are otherwise equal in a domain,
        that leaks the label, and a negative weight would exploit it.
        """
        active_mask = np.ones(t_scores.shape[1], bool)
        while True:
            regression = LogisticModel(ridge=_RIDGE_PENALTY).fit(t_scores * active_mask, y, weights)
            if self.weighting == "equal" or regression.coef_.min() >= 0:
                return regression
            active_mask[np.argmin(regression.coef_ * t_scores.std(axis=0))] = False

    def _fit_networks(self, X: Floats, domains: list[Hashable]) -> Floats:
        """Build and fuse the networks, and return the panel's t-scores."""
        k = min(self.neighbours or len(X) // 2, len(X) - 1)
        columns_by_domain: dict[Hashable, list[int]] = {}
        for column in np.flatnonzero(np.ptp(X, axis=0) > 0):
            columns_by_domain.setdefault(domains[column], []).append(int(column))
        needs_fusion = len(columns_by_domain) > 1
        fitted_networks = [
            SimilarityNetwork.fit(X, np.array(columns), neighbor_count=k, mu=self.mu, is_local=needs_fusion)
            for columns in columns_by_domain.values()
        ]
        self.domains_, self.networks_ = list(columns_by_domain), [network for network, _ in fitted_networks]
        terms = [weights for _, weights in fitted_networks] or [np.zeros((len(X), len(X)), np.float32)]
        del fitted_networks
        self.projections_ = fuse_networks(terms, self.cases_, rank=self.rank, thin=self.thin) if needs_fusion else []
        for m, projection in enumerate(self.projections_):
            terms[m] = projection.compute_training_similarities(terms[m], self.cases_)
        total = sum(terms[1:], terms[0])
        t_scores = self._convert_to_t_scores(terms if self.weighting == "learned" else [total], exclude_self=True)
        self.overview_, self.overview_cases_ = _summarize_bands(
            total + self._similarity_offset, self.cases_, t_scores.mean(axis=1)
        )
        return t_scores

    @property
    def _similarity_offset(self) -> np.float32:
        """The constant that ``fuse_networks`` subtracted from the sum of the domains' similarities."""
        return np.float32(len(self.projections_) / len(self.panel_))

    def use_double_precision(self) -> None:
        """Predict in float64, which is slower but avoids float32 rounding that depends on a row's index in its
        batch."""
        self.projections_ = [
            replace(projection, factors=[factor.astype(np.float64) for factor in projection.factors])
            for projection in self.projections_
        ]

    def compute_similarities(self, X: Floats) -> Floats:
        """Return the similarity of each row of ``X`` to each row of ``panel_``, relative to that row's mean
        similarity."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        total = (
            sum(self._compute_domain_similarities(X, m) for m in range(len(self.networks_))) + self._similarity_offset
        )
        return total / total.mean(axis=1, keepdims=True)

    def compute_t_scores(self, X: Floats) -> Floats:
        """Return the t-scores of ``X``: one column, or one for each of ``domains_`` if ``weighting="learned"``."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        if not self.networks_:
            return np.zeros((len(X), 1))
        X, inverse = find_unique_rows(X)
        if self.projections_ and len(self.projections_[0].factors) > 1:
            return self._compute_low_rank_t_scores(X)[inverse]
        domains = range(len(self.networks_))
        t_scores = [
            self._convert_to_t_scores(
                (self._compute_domain_similarities(X[batch], m) for m in domains), exclude_self=False
            )
            for batch in make_batch_slices(len(X), _BATCH_SIZE)
        ]
        return np.vstack(t_scores)[inverse]

    def _compute_domain_similarities(self, X: Floats, domain: int) -> Floats:
        values, inverse = find_unique_rows(X.take(self.networks_[domain].columns, axis=1))
        weights = self.networks_[domain].compute_weights(values)
        similarities = (
            reduce(multiply_rows, self.projections_[domain].factors, weights) if self.projections_ else weights
        )
        return similarities if len(values) == len(X) else similarities[inverse]

    def _compute_low_rank_t_scores(self, X: Floats) -> Floats:
        """Compute t-scores from the low-rank coordinates, without forming the similarity matrix."""
        coordinates, bases = [], [projection.factors[1] for projection in self.projections_]
        for network, projection in zip(self.networks_, self.projections_, strict=True):
            values, inverse = find_unique_rows(X.take(network.columns, axis=1))
            batches = [
                multiply_rows(network.compute_weights(values[block]), projection.factors[0])
                for block in make_batch_slices(len(values), _BATCH_SIZE)
            ]
            coordinates.append(np.vstack(batches)[inverse])
        if self.weighting == "equal":
            coordinates, bases = [np.hstack(coordinates)], [np.vstack(bases)]
        return np.column_stack(
            [compute_low_rank_welch_t(*pair, self.cases_) for pair in zip(coordinates, bases, strict=True)]
        )

    def _convert_to_t_scores(self, similarities: Iterable[Floats], *, exclude_self: bool) -> Floats:
        terms = similarities if self.weighting == "learned" else [reduce(operator.iadd, similarities)]
        return np.column_stack([compute_welch_t(term, self.cases_, exclude_self=exclude_self) for term in terms])

    def decision_function(self, X: Floats) -> Floats:
        """Return each row's log-odds of the second class."""
        t_scores = self.compute_t_scores(X)
        return self.regression_.decision_function(t_scores)

    def compute_path_log_odds(self, start: Floats, end: Floats, order: Ints) -> Floats:
        """Return the log-odds of the row ``start`` after each of the columns ``order`` takes its value in ``end``."""
        current, t_scores = start.astype(np.float64), []

        def compute_similarities(domain: int, columns: Ints) -> Floats:
            network = self.networks_[domain]
            is_member = np.isin(columns, network.columns)
            positions = np.searchsorted(network.columns, columns[is_member])
            weights = network.compute_path_weights(current[network.columns], end[network.columns], positions)
            return (self.projections_[domain](weights) if self.projections_ else weights)[np.cumsum(is_member)]

        batch_size = max(_PATH_BATCH_SIZE, _PATH_BATCH_CELLS // len(self.networks_[0].points))
        for batch in make_batch_slices(len(order), batch_size):
            similarities = [compute_similarities(domain, order[batch]) for domain in range(len(self.networks_))]
            t_scores.append(self._convert_to_t_scores(similarities, exclude_self=False))
            current[order[batch]] = end[order[batch]]
        return self.regression_.decision_function(np.vstack(t_scores))

    def predict_proba(self, X: Floats) -> Floats:
        """Return the probability of each of ``classes_``, with shape (rows, 2)."""
        log_odds = self.decision_function(X)
        return expit(np.column_stack([-log_odds, log_odds]))

    def predict(self, X: Floats) -> Ints:
        """Return each row's more probable class."""
        positive = self.decision_function(X) >= 0
        return self.classes_[positive.astype(np.int64)]

    def validate_state(self, sizes: Sizes) -> None:
        check_invariant(self.cases_ < sizes["panel"], f"cases_={self.cases_} leaves the panel without controls")
        check_invariant(
            len(self.projections_) in (0, sizes["domains"]), "projections_ must have one item for each domain"
        )
        check_invariant(
            len({len(item.factors) for item in self.projections_}) <= 1, "projections_ differ in their factor count"
        )
        sizes.bind("t_scores", max(sizes["domains"], 1) if self.weighting == "learned" else 1)


def _summarize_bands(similarity: Floats, case_count: int, t_scores: Floats) -> tuple[Floats, Bools]:
    """Return the mean similarity between t-score bands, relative to the overall mean, and the mask of case bands."""
    is_case = np.arange(len(similarity)) < case_count
    band = np.zeros(len(is_case), np.int64)
    for members in (np.flatnonzero(is_case), np.flatnonzero(~is_case)):
        band_count = min(_BAND_COUNT, max(len(members) // 2, 1))
        band[members[np.argsort(-t_scores[members], kind="stable")]] = (
            band.max() + (members[0] > 0) + np.arange(len(members)) * band_count // len(members)
        )
    membership = np.eye(band.max() + 1, dtype=np.float32)[band]
    sizes, self_similarity = membership.sum(axis=0), np.diag(similarity.diagonal() @ membership)
    totals, pairs = membership.T @ similarity @ membership - self_similarity, np.outer(sizes, sizes) - np.diag(sizes)
    return totals / np.maximum(pairs, 1) / (totals.sum() / pairs.sum() or 1), is_case @ membership > 0
