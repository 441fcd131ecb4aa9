"""Feature blocks that estimate each marker's true trajectory."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ehrlab.core.arrays import Floats
from ehrlab.core.schema import FiniteArray, Instance, ListOf, Sizes
from ehrlab.features.code_vocabulary import CodeVocabulary
from ehrlab.features.pipeline import Feature
from ehrlab.features.preprocessing import Winsorizer
from ehrlab.features.time_grid import TimeGrid, iter_measurements
from ehrlab.methods.cox.design_matrix import create_unbounded_clipping
from ehrlab.models.functional.fpca import FunctionalComponents
from ehrlab.models.functional.measurements import RepeatedMeasurements
from ehrlab.models.joint import Trajectories
from ehrlab.sampling.sample import Sample
from ehrlab.storage import register_serializable

MAX_GRID_POINTS, MIN_GRID_POINTS = 60, 12
_MAX_QUICK_COLUMNS = 300
_POINTS_PER_MEASUREMENT = 3


def build_time_grid(sample: Sample, markers: CodeVocabulary, *, is_full_resolution: bool) -> TimeGrid:
    """Build a time grid across the look-back or, without one, across 95% of the markers' records.

    Unless ``is_full_resolution``, it is no finer than the densest marker needs, since more points would duplicate
    columns.
    """
    histories, marker_indices = markers.select_time_series(sample)
    ages = histories.get_record_ages()
    span = sample.window_length or float(np.quantile(ages, 0.95)) or float(ages.max())
    max_mean_count = (np.bincount(marker_indices, histories.get_statistic("count")) / np.bincount(marker_indices)).max()
    point_count = min(round(_POINTS_PER_MEASUREMENT * max_mean_count), _MAX_QUICK_COLUMNS // len(markers))
    return TimeGrid(
        span, MAX_GRID_POINTS if is_full_resolution else int(np.clip(point_count, MIN_GRID_POINTS, MAX_GRID_POINTS))
    )


@register_serializable(
    "gridded-markers",
    markers=Instance("vocabulary", codes="markers"),
    grid=Instance("time-grid", points="points"),
    limits=ListOf(Instance("step.clipping", features="value_columns"), "markers", allow_empty=False),
)
@dataclass(frozen=True)
class GriddedMarkers:
    """The markers' measurements, snapped to the nearest grid point and clipped to each marker's limits."""

    markers: CodeVocabulary
    grid: TimeGrid
    limits: list[Winsorizer]

    @classmethod
    def fit(cls, sample: Sample, markers: CodeVocabulary, grid: TimeGrid, *, clip: bool) -> Self:
        values = (value[:, None] for *_, value in iter_measurements(sample, markers))
        return cls(
            markers,
            grid,
            [Winsorizer.fit(marker_values) if clip else create_unbounded_clipping(1) for marker_values in values],
        )

    def extract_measurements(self, sample: Sample) -> list[RepeatedMeasurements]:
        return [
            RepeatedMeasurements(
                patient,
                self.grid.find_nearest_points(age),
                limits.transform(value[:, None])[:, 0],
                (len(sample), self.grid.points),
            )
            for limits, (patient, age, value) in zip(self.limits, iter_measurements(sample, self.markers), strict=True)
        ]

    def validate_state(self, sizes: Sizes) -> None:
        sizes.bind("value_columns", 1)


@register_serializable(
    "block.smoothed-curves",
    source=Instance("gridded-markers", markers="markers", points="points"),
    components=ListOf(Instance("functional-components", points="points"), "markers"),
)
@dataclass(frozen=True)
class SmoothedCurves:
    """Each marker's value at each grid point, smoothed by functional principal components."""

    source: GriddedMarkers
    components: list[FunctionalComponents]

    @classmethod
    def fit(cls, sample: Sample, source: GriddedMarkers) -> Self:
        return cls(source, [FunctionalComponents.fit(readings) for readings in source.extract_measurements(sample)])

    @property
    def features(self) -> list[Feature]:
        marker_features = self.source.markers.build_features([" (over time)"])
        return [feature for feature in marker_features for _ in range(self.source.grid.points)]

    def extract_values(self, sample: Sample) -> Floats:
        return np.hstack(self.predict_curves(sample))

    def predict_curves(self, sample: Sample) -> list[Floats]:
        return [
            components.predict_curves(marker_readings)
            for components, marker_readings in zip(
                self.components, self.source.extract_measurements(sample), strict=True
            )
        ]


@register_serializable(
    "block.current-values",
    source=Instance("gridded-markers", markers="markers", points="points"),
    trajectories=Instance("trajectories", markers="markers", points="points"),
    association=FiniteArray("markers"),
)
@dataclass(frozen=True)
class CurrentValues:
    """A joint model's expected true value of each marker at the window's end, then the SD of their weighted sum."""

    source: GriddedMarkers
    trajectories: Trajectories
    association: Floats

    @property
    def features(self) -> list[Feature]:
        marker_features = self.source.markers.build_features([" (true level)"])
        return [*marker_features, Feature("Uncertainty of the true levels", "", marker_features[0].domain)]

    def extract_values(self, sample: Sample) -> Floats:
        intercepts, variance = self.trajectories.predict_intercepts(
            self.source.extract_measurements(sample), self.association
        )
        return np.column_stack([self.trajectories.predict_means(np.zeros(1)).T + intercepts, np.sqrt(variance)])

    def predict_curves(self, sample: Sample) -> list[Floats]:
        intercepts, _ = self.trajectories.predict_intercepts(self.source.extract_measurements(sample), self.association)
        return list(intercepts.T[:, :, None] + self.trajectories.predict_means(self.source.grid.times)[:, None, :])
