"""Cumulative incidence under competing risks, and the risk curves of any survival model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ehrlab.core.arrays import Floats, make_batch_slices
from ehrlab.core.schema import FloatArray, Instance
from ehrlab.models.base import SurvivalModel, get_score_resolution
from ehrlab.models.joint import JointHazards
from ehrlab.models.linear.cox import ProportionalHazards
from ehrlab.storage import register_serializable

_INTERVAL_COUNT = 25
_MAX_BATCH_ENTRIES = 2_000_000  # entries of a forest's hazard curves in memory at a time


def predict_cumulative_hazards(model: Any, X: Floats, times: Floats) -> Floats:
    """Return the cumulative hazard of a single-cause survival ``model``, with shape (rows, times)."""
    if isinstance(model, JointHazards):
        return np.column_stack([np.exp(model.log_cumulative_hazard(X, time)) for time in times])
    if isinstance(model, ProportionalHazards):
        return _scale_baseline_hazards(model, model.predict(X), times)
    elapsed_counts = np.searchsorted(model.event_times_, times, side="right")
    batches = make_batch_slices(len(X), max(1, _MAX_BATCH_ENTRIES // len(model.event_times_)))
    return np.vstack(
        [model.cumulative_hazard(X[rows])[:, elapsed_counts - 1] * (elapsed_counts > 0) for rows in batches]
    )


def _scale_baseline_hazards(model: ProportionalHazards, log_hazard_ratios: Floats, times: Floats) -> Floats:
    return np.outer(np.exp(np.minimum(log_hazard_ratios, 500)), compute_baseline_hazards(model, times))


def compute_baseline_hazards(model: ProportionalHazards | JointHazards, times: Floats) -> Floats:
    """Return the cumulative hazard at ``times`` for a row equal to ``model.mean_``."""
    if isinstance(model, JointHazards):
        return np.exp(model.intercept_) * times**model.shape_
    return np.append(0, model.cumulative_hazard_)[np.searchsorted(model.event_times_, times, side="right")]


@register_serializable(
    "cumulative-incidence",
    event=Instance("survival.*", features="features"),
    competing=Instance("survival.*", features="features"),
    times=FloatArray(None),
)
@dataclass(frozen=True, eq=False)
class CumulativeIncidence:
    """The cumulative incidence of an event, from two cause-specific models that each treat the other cause as
    censoring.

    Over each time interval, event-free survival ``exp(-H1 - H2)`` decreases, and the event accounts for the fraction
    ``dH1 / (dH1 + dH2)`` of the decrease. Unlike a product-limit estimate, this never exceeds 1 at extreme risk, and
    equals ``1 - exp(-H1)`` without a competing hazard.
    """

    event: SurvivalModel
    competing: SurvivalModel
    times: Floats  # the sorted training event times of both causes

    @property
    def resolution(self) -> float:
        return get_score_resolution(self.event)

    @property
    def cause_models(self) -> tuple[Any, Any]:
        return self.event, self.competing

    def compute_interval_ends(self, time: float) -> Floats:
        """Return the ends of intervals up to ``time`` that contain about equally many events."""
        earlier = self.times[self.times < time]
        return np.unique(np.append(earlier[:: max(1, -(-len(earlier) // _INTERVAL_COUNT))], time))

    def event_probability(self, X: Floats, time: float) -> Floats:
        times = self.compute_interval_ends(time)
        return self._combine_hazards(*(predict_cumulative_hazards(model, X, times) for model in self.cause_models))

    def convert_log_hazard_ratios(self, log_hazard_ratios: Floats, time: float) -> Floats:
        """Return ``event_probability`` from the (2, rows) predictions of proportional-hazards ``cause_models``."""
        times, pairs = self.compute_interval_ends(time), zip(self.cause_models, log_hazard_ratios, strict=True)
        return self._combine_hazards(*(_scale_baseline_hazards(model, ratios, times) for model, ratios in pairs))

    @staticmethod
    def _combine_hazards(event_hazard: Floats, competing_hazard: Floats) -> Floats:
        event_increments, total_increments = (
            np.diff(event_hazard, prepend=0),
            np.diff(event_hazard + competing_hazard, prepend=0),
        )
        event_free_survival = np.exp(
            -np.column_stack([np.zeros(len(event_hazard)), (event_hazard + competing_hazard)[:, :-1]])
        )
        return np.clip(
            (
                event_free_survival
                * -np.expm1(-total_increments)
                * event_increments
                / np.where(total_increments > 0, total_increments, 1)
            ).sum(axis=1),
            0,
            1,
        )


def predict_risk_curves(model: SurvivalModel, X: Floats, times: Floats) -> Floats:
    """Return the probability of the event under any survival ``model``, with shape (rows, times)."""
    if isinstance(model, CumulativeIncidence):
        return np.column_stack([model.event_probability(X, time) for time in times])
    return -np.expm1(-predict_cumulative_hazards(model, X, times))
