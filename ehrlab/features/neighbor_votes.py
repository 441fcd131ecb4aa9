"""Fill a missing category with the most frequent level among the nearest donors that have it.

Each category has its own distance, which excludes its own variables. Those are at their defaults in a row that lacks
the category, so their term depends only on the donor. One pass over the variables therefore ranks the donors for all
categories. The ranking is in float32. Distances are summed directly where it has a near tie, so its rounding does not
affect the votes.
"""

from typing import NamedTuple

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.jit import compile_kernel
from ehrlab.models.forest.intrinsics import entry_kernel, find_lowest_set_bit, inline_kernel
from ehrlab.models.forest.row_masks import MASK_SIZE, MASK_WORD_COUNT, find_greater_rows, store_mask

NEIGHBOR_COUNT = 5
_CHUNK_COUNT = 8  # the smallest distances in these parts of the donors bound that of the last neighbor
_CHUNK_MULTIPLE = 32  # donors; the loop over a chunk then has no scalar remainder
_ROUNDING_ERROR = 1e-6  # of the difference of two distances, for each summed term, relative to the squared norms
_CANCELLATION_ERROR = 1e-10  # of the offsets, relative to the largest
_UNREACHABLE = 1e30  # the offset of a donor that lacks the category, or is padding


class _Donors(NamedTuple):
    """The donors, padded to a multiple of ``MASK_SIZE`` where an axis is marked as padded."""

    points: Floats  # shape (donors, regressors)
    deviations: Floats  # shape (regressors, padded donors): the differences from the defaults
    column_starts: Ints  # per category, into ``columns``
    columns: Ints
    owners: Ints  # per regressor: its category, or -1
    offsets: Floats  # shape (categories, padded donors): the squared distance from the defaults
    levels: Ints  # shape (categories, donors): the index of the level, in the lexicographic order of the indicators
    priors: Floats  # shape (categories, levels): half the frequency of the level
    observed_counts: Ints  # per category


class _Buffers(NamedTuple):
    products: Floats  # by padded donor: adding a category's offsets gives the row's squared distances
    negated: Floats  # by padded donor: minus those distances
    masks: Ints  # the bits of the candidates
    neighbors: Ints
    distances: Floats  # of ``neighbors``
    votes: Floats  # by level


def fill_categories(
    filled: Floats,
    matrix: Floats,
    regressors: Floats,
    *,
    defaults: Floats,
    points: Floats,
    values: Floats,
    categories: list[Ints],
    owners: Ints,
) -> None:
    """Overwrite the entries of ``filled`` for each of ``categories`` that is NaN in a row of ``matrix``.

    Parameters
    ----------
    regressors, points
        The coordinates of the rows of ``matrix``, and those of the donors.
    defaults
        The coordinates of a row in which everything is missing.
    values
        The donors' leading columns of ``matrix``.
    categories
        The indices of each category's indicator columns, of which at most one is 1 in a row.
    owners
        For each coordinate, the index of its category, or -1.
    """
    padded_count, column_counts = len(points) - len(points) % -MASK_SIZE, list(map(len, categories))
    donors = _Donors(
        np.ascontiguousarray(points, np.float64),
        np.zeros((len(defaults), padded_count), np.float32),
        np.cumsum([0, *column_counts]),
        np.concatenate(categories).astype(np.uint64),
        owners,
        np.full((len(categories), padded_count), _UNREACHABLE, np.float32),
        np.zeros((len(categories), len(points)), np.uint16),
        np.zeros((len(categories), max(column_counts) + 1)),
        np.zeros(len(categories), np.int64),
    )
    max_norm = _index_donors(donors, np.require(values, np.float64, ["C", "W"]), defaults)
    missing_mask = np.isnan(matrix.take([columns[0] for columns in categories], axis=1))
    missing_mask &= donors.observed_counts > 0
    scratch = _Buffers(
        np.empty(padded_count, np.float32),
        np.full(padded_count, -_UNREACHABLE, np.float32),
        np.empty(padded_count // MASK_SIZE * MASK_WORD_COUNT, np.int64),
        np.empty(padded_count, np.uint64),
        np.empty(padded_count),
        np.zeros(donors.priors.shape[1]),
    )
    regressors = np.ascontiguousarray(regressors)
    _fill_rows(filled, missing_mask, regressors, defaults, donors, _CANCELLATION_ERROR * max_norm, scratch)


@compile_kernel
def _index_donors(donors: _Donors, values: Floats, defaults: Floats) -> float:
    """Fill the arrays derived from ``donors.points``. Return the largest squared distance from ``defaults``."""
    own_terms, max_norm = np.empty(len(donors.offsets) + 1), 0.0  # the last is of the regressors without a category
    for donor in range(len(donors.points)):
        own_terms.fill(0)
        for regressor in range(len(defaults)):
            deviation = donors.deviations[regressor, donor] = donors.points[donor, regressor] - defaults[regressor]
            own_terms[donors.owners[regressor]] += deviation**2
        norm = own_terms.sum()
        max_norm = max(max_norm, norm)
        for category in range(len(donors.offsets)):
            start, stop = donors.column_starts[category], donors.column_starts[category + 1]
            if not np.isnan(values[donor, donors.columns[start]]):
                level = 0
                for position in range(start, stop):
                    level = max(level, (stop - position) * (values[donor, donors.columns[position]] == 1))
                donors.levels[category, donor], donors.offsets[category, donor] = level, norm - own_terms[category]
                donors.priors[category, level] += 1
                donors.observed_counts[category] += 1
    for category in range(len(donors.offsets)):
        for level in range(donors.priors.shape[1]):
            donors.priors[category, level] /= 2 * donors.observed_counts[category]
    return max_norm


@entry_kernel
def _fill_rows(
    filled: Floats,
    missing_mask: Bools,
    regressors: Floats,
    defaults: Floats,
    donors: _Donors,
    offset_error: float,
    scratch: _Buffers,
) -> None:
    neighbors, distances = scratch.neighbors, scratch.distances
    for row in range(len(filled)):
        norm, relative_error = 0.0, 0.0
        for category in range(missing_mask.shape[1]):
            if not missing_mask[row, category]:
                continue
            if relative_error == 0:
                norm, relative_error = _compute_products(regressors[row], defaults, donors, scratch.products)
            rank = min(NEIGHBOR_COUNT, donors.observed_counts[category])
            bound = _compute_negated_distances(donors.offsets[category], len(donors.points), rank, scratch)
            count = _list_candidates(bound + relative_error * (norm + bound) + offset_error, scratch)
            last = max(_find_ranked_value(distances[:count], rank), 0)
            count = _keep_nearest(neighbors, distances, count, last + relative_error * (norm + last) + offset_error)
            levels, priors = donors.levels[category], donors.priors[category]
            level, vote_count = _select_level(neighbors[:count], levels, priors, scratch.votes)
            if count > rank and 2 * (count - vote_count) >= rank:  # the near ties could change the majority
                for index in range(count):
                    distances[index] = _compute_distance(regressors[row], donors, neighbors[index], category)
                count = _keep_nearest(neighbors, distances, count, _find_ranked_value(distances[:count], rank))
                level, _ = _select_level(neighbors[:count], levels, priors, scratch.votes)
            stop = donors.column_starts[category + 1]
            for position in range(donors.column_starts[category], stop):
                filled[row, donors.columns[np.uint64(position)]] = position == stop - level


@inline_kernel
def _compute_products(point: Floats, defaults: Floats, donors: _Donors, products: Floats) -> tuple[float, float]:
    """Fill ``products``. Return the squared distance of ``point`` from the defaults, and the relative error."""
    norm, term_count = 0.0, 4
    for regressor in range(len(defaults)):
        norm += (point[regressor] - defaults[regressor]) ** 2
    products.fill(norm)
    for regressor in range(len(defaults)):
        if point[regressor] != defaults[regressor]:
            factor, term_count = np.float32(2 * (point[regressor] - defaults[regressor])), term_count + 1
            for donor in range(len(products)):
                products[donor] -= factor * donors.deviations[regressor, donor]
    return norm, term_count * _ROUNDING_ERROR


@inline_kernel
def _compute_negated_distances(offsets: Floats, donor_count: int, rank: int, scratch: _Buffers) -> float:
    """Fill ``negated``, and return an upper bound on the ``rank``-th smallest distance."""
    chunk_size = np.uint64(-(-donor_count // (_CHUNK_COUNT * _CHUNK_MULTIPLE)) * _CHUNK_MULTIPLE)
    for chunk in range(np.uint64(_CHUNK_COUNT)):
        smallest = np.int32(2**31 - 1)  # positive floats are ordered as their bits are, and integer minima vectorize
        for index in range(chunk_size):
            donor = chunk * chunk_size + index
            distance = np.float32(scratch.products[donor] + offsets[donor])
            scratch.negated[donor], smallest = -distance, min(smallest, distance.view(np.int32))
        scratch.distances[chunk] = np.int32(max(smallest, np.int32(0))).view(np.float32)
    return _find_ranked_value(scratch.distances[:_CHUNK_COUNT], rank)


@inline_kernel
def _list_candidates(limit: float, scratch: _Buffers) -> int:
    """Write the donors whose distance is at most ``limit`` to ``neighbors``, and return their count."""
    threshold, count = np.float32(-min(limit * (1 + _ROUNDING_ERROR), _UNREACHABLE / 2) - 1e-30), 0
    for block in range(len(scratch.negated) // MASK_SIZE):
        store_mask(scratch.masks, block, find_greater_rows(scratch.negated, block, threshold))
    for word_index, word in enumerate(scratch.masks):
        while word:
            donor = np.uint64(64 * word_index + find_lowest_set_bit(word))
            scratch.neighbors[np.uint64(count)], scratch.distances[np.uint64(count)] = donor, -scratch.negated[donor]
            count, word = count + 1, word & (word - 1)
    return count


@inline_kernel
def _keep_nearest(neighbors: Ints, distances: Floats, count: int, limit: float) -> int:
    """Keep those of the first ``count`` neighbors whose distance is at most ``limit``. Return their count."""
    kept_count = 0
    for index in range(count):
        neighbors[kept_count] = neighbors[index]
        kept_count += distances[index] <= limit
    return kept_count


@inline_kernel
def _find_ranked_value(values: Floats, rank: int) -> float:
    """Return the ``rank``-th smallest of ``values``, for a ``rank`` from 1 to 5, by insertion without branches."""
    first = second = third = fourth = fifth = np.inf
    for value in values:
        fifth = min(fifth, max(fourth, value))
        fourth = min(fourth, max(third, value))
        third = min(third, max(second, value))
        second = min(second, max(first, value))
        first = min(first, value)
    return (first, second, third, fourth, fifth)[rank - 1]


@inline_kernel
def _compute_distance(point: Floats, donors: _Donors, donor: int, category: int) -> float:
    total = 0.0
    for regressor in range(len(point)):
        if donors.owners[regressor] != category:
            total += (point[regressor] - donors.points[donor, regressor]) ** 2
    return total


@inline_kernel
def _select_level(neighbors: Ints, levels: Ints, priors: Floats, votes: Floats) -> tuple[int, float]:
    """Return the winning level among ``neighbors``, and its votes. ``votes`` is zero before and after."""
    for donor in neighbors:
        votes[levels[donor]] += 1
    winner, best_score = 0, -1.0
    for donor in neighbors:
        score = votes[levels[donor]] + priors[levels[donor]]
        if score > best_score or (score == best_score and levels[donor] < winner):
            winner, best_score = levels[donor], score
    vote_count = votes[winner]
    for donor in neighbors:
        votes[levels[donor]] = 0
    return winner, vote_count
