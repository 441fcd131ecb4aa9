"""The patient similarity network of one PsDF domain."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.jit import compile_kernel
from ehrlab.core.schema import POSITIVE, FiniteArray, FloatArray, IndexArray, Integer, Sizes, check_invariant
from ehrlab.models.psdf.distances import DISTANCE_TOLERANCE, PointIndex, compute_signed_distances, iter_neighborhoods
from ehrlab.storage import register_serializable

_LOG_2, _LOG_2_LEADING = math.log(2), 355 / 512  # multiples of the second are exact in float32

_MAX_CACHED_INDEX_COLUMNS = 2000


@register_serializable(
    "similarity-network",
    columns=IndexArray("columns", into="features", allow_empty=False),
    mean=FiniteArray("columns"),
    sd=FloatArray("columns"),
    points=FiniteArray("panel", "columns"),
    radius=FloatArray("panel"),
    neighbor_count=Integer(minimum=1),
    mu=POSITIVE,
    is_local=bool,
)
@dataclass(frozen=True)
class SimilarityNetwork:
    """The standardized training rows of one domain, each with the mean distance to its K nearest neighbors.

    The weights are the affinities W or, if ``is_local``, the local kernel q: W restricted to the K nearest neighbors
    and all ties with the K-th, normalized to sum to 1.
    """

    columns: Ints
    mean: Floats
    sd: Floats
    points: Floats
    radius: Floats
    neighbor_count: int
    mu: float
    is_local: bool

    @classmethod
    def fit(cls, X: Floats, columns: Ints, *, neighbor_count: int, mu: float, is_local: bool) -> tuple[Self, Floats]:
        """Return the network and the weights among the rows of ``X``. A row is not its own neighbor."""
        mean, sd = X[:, columns].mean(axis=0), X[:, columns].std(axis=0, ddof=1)
        points = (X[:, columns] - mean) / sd
        distance, radius = np.empty((len(points), len(points)), np.float32), np.empty(len(points), np.float32)
        for block, *neighborhood in iter_neighborhoods(
            points, PointIndex.from_points(points), neighbor_count, exclude_self=True
        ):
            distance[block], radius[block] = neighborhood
        network = cls(columns, mean, sd, points, radius, neighbor_count, mu, is_local)
        return network, network._apply_kernel(distance, radius)

    @cached_property
    def _index(self) -> PointIndex:
        return PointIndex.from_points(self.points)

    def compute_weights(self, values: Floats) -> Floats:
        """Return the weights from new rows to the training rows. ``values`` holds only this domain's columns."""
        weights, rows = np.empty((len(values), len(self.points)), np.float32), (values - self.mean) / self.sd
        # A run keeps every fold's model, so caching the index would double the memory of a wide network.
        index = self._index if len(self.columns) <= _MAX_CACHED_INDEX_COLUMNS else PointIndex.from_points(self.points)
        for block, distance, radius in iter_neighborhoods(rows, index, self.neighbor_count, exclude_self=False):
            weights[block] = self._apply_kernel(distance, radius)
        return weights

    def compute_path_weights(self, start: Floats, end: Floats, order: Ints) -> Floats:
        """Return the weights of ``start``, and after each of the columns ``order`` takes its value in ``end``.

        Each step updates the distances, so it costs the same for any number of columns.
        """
        start, end = (start - self.mean) / self.sd, (end - self.mean) / self.sd
        changes = (end - start)[order, None] * ((end + start)[order, None] - 2 * self.points.T[order])
        point_norms = np.einsum("ij,ij->i", self.points, self.points)
        squared = np.vstack([start @ start - 2 * (self.points @ start) + point_norms, changes]).cumsum(axis=0)
        tolerances = np.full(len(squared), DISTANCE_TOLERANCE * (start @ start + end @ end + point_norms.max()))
        return self._apply_kernel(*compute_signed_distances(squared, self.neighbor_count, tolerances))

    def _apply_kernel(self, distance: Floats, radius: Floats) -> Floats:
        """Overwrite each ``distance`` with its normal density, whose standard deviation is ``mu (r(x) + r(j) + d) /
        3``.
        """
        _convert_to_densities(distance, radius, self.radius, np.float32(self.mu / 3), self.is_local)
        if self.is_local:
            distance /= distance.sum(axis=1, keepdims=True)
        return distance

    def validate_state(self, sizes: Sizes) -> None:
        check_invariant(
            self.neighbor_count <= sizes["panel"], f"neighbours={self.neighbor_count} exceeds the panel's size"
        )


@compile_kernel(fastmath={"contract"})
def _convert_to_densities(
    distance: Floats, radius: Floats, point_radii: Floats, scale: np.float32, is_local: bool
) -> None:
    for row in range(len(distance)):
        row_radius = radius[row]
        for index in range(len(point_radii)):
            signed = distance[row, index]
            normalizer = np.float32(1) / max((abs(signed) + row_radius + point_radii[index]) * scale, np.float32(1e-8))
            density = normalizer * _compute_exponential(
                np.float32(-0.5) * (signed * normalizer) * (signed * normalizer)
            )
            distance[row, index] = np.float32(0) if is_local and np.copysign(np.float32(1), signed) < 0 else density


@compile_kernel(fastmath={"contract"}, forceinline=True)
def _compute_exponential(x: np.float32) -> np.float32:
    """Return ``exp(x)`` for ``x <= 0``, to float32 precision. Unlike numba's function, this vectorizes."""
    x = np.float32(-104) if x < np.float32(-104) else x  # the result underflows to 0
    exponent = np.floor(x * np.float32(1 / _LOG_2) + np.float32(0.5))
    remainder = x - exponent * np.float32(_LOG_2_LEADING) - exponent * np.float32(_LOG_2 - _LOG_2_LEADING)
    series = np.float32(0)
    for factorial in (5040, 720, 120, 24, 6, 2, 1, 1):
        series = series * remainder + np.float32(1 / factorial)
    # The power of two is built 2 ** 32 too large, so that it is never subnormal.
    return series * np.int32((np.int32(exponent) + 127 + 32) << 23).view(np.float32) * np.float32(2.0**-32)
