"""Per-row outcomes and inverse-probability-of-censoring weights (IPCW)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Outcomes:
    """Binary outcomes, or right-censored times to event with competing risks if ``duration`` is set."""

    event: Bools  # at any time during follow-up
    competing: Bools
    duration: Floats | None = None  # from the index to the event or last contact
    horizon: float = np.inf
    strata: Ints | None = None  # under a repeated index, each row's index number; censoring is estimated within each

    def __len__(self) -> int:
        return len(self.event)

    def take(self, rows: Ints | Bools | slice) -> Self:
        duration = None if self.duration is None else self.duration[rows]
        strata = None if self.strata is None else self.strata[rows]
        return type(self)(self.event[rows], self.competing[rows], duration, self.horizon, strata)

    def censor_at_horizon(self) -> Self:
        """Return the same outcomes, with follow-up that ends at the horizon."""
        if self.duration is None:
            return self
        competing = self.competing & (self.duration <= self.horizon)
        return replace(self, event=self.is_case, competing=competing, duration=np.minimum(self.duration, self.horizon))

    @cached_property
    def is_case(self) -> Bools:
        """Mask of rows with the event in ``(index, index + horizon]``."""
        return self.event if self.duration is None else self.event & (self.duration <= self.horizon)

    @cached_property
    def is_known(self) -> Bools:
        """Mask of rows not censored before the horizon. A competing event is a known non-event."""
        if self.duration is None:
            return np.ones(len(self), bool)
        return self.event | self.competing | (self.duration >= self.horizon)

    @property
    def is_control(self) -> Bools:
        """Mask of rows known to be event-free at the horizon."""
        return self.is_known & ~self.is_case

    @property
    def label(self) -> Floats:
        """Binary target: 1 for a case, 0 for a control, NaN if censored before the horizon."""
        return np.where(self.is_known, self.is_case, np.nan)

    @cached_property
    def descending_time_order(self) -> Ints:
        """Row indices by descending ``duration``, with censored rows before events at a tied time."""
        assert self.duration is not None
        return np.lexsort((self.event, -self.duration)).astype(np.int32)

    @cached_property
    def weights(self) -> Floats:
        """IPCW weight of each row; 0 if censored before the horizon."""
        return self.compute_censoring_weights(np.ones((len(self), 1)))[:, 0]

    def compute_censoring_weights(self, counts: Floats) -> Floats:
        """Compute IPCW weights for each resample. ``counts`` holds draw counts, with shape (rows, resamples).

        A row with a known outcome has weight ``1 / G(t-)``, where ``t = min(duration, horizon)`` and ``G`` is the
        Kaplan-Meier estimate of the censoring survival function. At tied times, events precede censoring.
        """
        if self.is_known.all():
            return counts
        if self.strata is not None:
            weights = np.empty(counts.shape)
            for rows, outcomes in self._stratum_outcomes:
                weights[rows] = outcomes.compute_censoring_weights(counts[rows])
            return weights
        aggregator, bin_indices = self._time_bins
        known_counts, censored_counts = np.split(aggregator @ counts, 2)
        at_risk_counts = np.cumsum((known_counts + censored_counts)[::-1], axis=0)[::-1] - known_counts
        left_limits = np.ones((len(known_counts) + 1, counts.shape[1]))
        np.cumprod(1 - censored_counts[:-1] / np.maximum(at_risk_counts[:-1], 1), axis=0, out=left_limits[1:-1])
        left_limits[-1] = np.inf  # every censored row's bin is clipped to this one
        weights = np.maximum(left_limits, 1e-12, out=left_limits).take(bin_indices, axis=0, mode="clip")
        return np.divide(counts, weights, out=weights)

    def add_censoring_influence(self, influence: Floats) -> Floats:
        """Add to each row's ``influence`` on a weighted metric its indirect influence through the estimated weights."""
        if self.is_known.all():
            return influence
        if self.strata is not None:
            total = np.empty(len(self))
            for rows, outcomes in self._stratum_outcomes:
                total[rows] = outcomes.add_censoring_influence(influence[rows])
            return total
        aggregator, bin_indices = self._time_bins
        time_indices, is_censored = bin_indices % (aggregator.shape[0] // 2), ~self.is_known
        later_counts, later_influence = (
            sums.sum() - np.cumsum(sums) for sums in (np.bincount(time_indices), np.bincount(time_indices, influence))
        )
        censored_counts, mean_influence = (
            np.bincount(time_indices, is_censored),
            later_influence / np.maximum(later_counts, 1),
        )
        compensator = mean_influence * censored_counts / np.maximum(later_counts + censored_counts, 1)
        return (
            influence
            + is_censored * (mean_influence - compensator)[time_indices]
            - (np.cumsum(compensator) - compensator)[time_indices]
        )

    @cached_property
    def _stratum_outcomes(self) -> list[tuple[Ints, Self]]:
        """The rows and outcomes of each stratum.

        If the longest follow-up of a stratum is censored before the horizon, its known rows are events only, and cannot
        stand in for the others. Such a stratum is pooled with the previous one.
        """
        assert self.duration is not None
        assert self.strata is not None
        strata = np.unique(self.strata, return_inverse=True)[1]
        longest = np.zeros((2, strata.max() + 1))
        np.maximum.at(longest, (self.is_known.astype(int), strata), np.minimum(self.duration, self.horizon))
        labels = np.maximum(np.cumsum(longest[1] > longest[0]) - 1, 0)[strata]
        pooled = replace(self, strata=None)
        row_groups = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
        return [(rows, pooled.take(rows)) for rows in row_groups]

    @cached_property
    def _time_bins(self) -> tuple[sparse.csc_array, Ints]:
        """A sparse matrix that sums rows by time, known outcomes first and then censored ones, and each row's bin.

        A bin ends at each censoring time, since the censoring survival function changes nowhere else.
        """
        assert self.duration is not None
        censoring_times = np.unique(self.duration[~self.is_known])
        time_count = len(censoring_times) + 1
        bin_indices = np.searchsorted(censoring_times, self.duration) + time_count * ~self.is_known
        return sparse.csc_array(
            (np.ones(len(self)), bin_indices, np.arange(len(self) + 1)), (2 * time_count, len(self))
        ), bin_indices

    def reweight_to_prevalence(self, weights: Floats, prevalence: float | None) -> Floats:
        """Rescale ``weights`` so that cases have the fraction ``prevalence`` of an unchanged total."""
        if prevalence is None:
            return weights
        case_fraction = weights[self.is_case].sum(axis=0) / weights.sum(axis=0)
        is_case = self.is_case.reshape((-1,) + (1,) * (weights.ndim - 1))
        return weights * np.where(is_case, prevalence / case_fraction, (1 - prevalence) / (1 - case_fraction))
