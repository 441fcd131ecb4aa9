"""Score held-out patients under each mask, without scoring again the rows that a mask leaves as they were."""

from collections.abc import Callable, Sequence

import numpy as np

from ehrlab.core.arrays import Bools, Floats, make_batch_slices
from ehrlab.sampling.masking import DELAY, DROP_DOMAIN, Mask
from ehrlab.sampling.sample import Sample

_MAX_BATCH_ROWS = 32_000  # rows of masked copies in one call of the model, which may score duplicates once
_MAX_BATCH_CELLS = 600_000  # of their patient table


def score_under_masks(
    score: Callable[[Sample], Floats],
    sample: Sample,
    masks: Sequence[Mask],
    apply_mask: Callable[[Mask], Sample],
    *,
    can_concatenate: bool,
) -> Floats:
    """Return ``score(apply_mask(mask))`` for each of ``masks``, with shape (masks, rows).

    ``masks`` starts with ``NO_MASK``, and its rates increase. ``can_concatenate`` states that the masked copies share
    their record arrays, except under a delay.
    """
    row_count = min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // max(len(sample.columns), 1))
    masks_per_batch = max(row_count // len(sample), 1) if can_concatenate else 1
    batched_indices = [index for index in range(1, len(masks)) if masks[index][0] != DELAY]
    batches = [
        *(batched_indices[batch] for batch in make_batch_slices(len(batched_indices), masks_per_batch)),
        *([index] for index, mask in enumerate(masks) if mask[0] == DELAY),
    ]
    scores = np.empty((len(masks), len(sample)))
    scores[0] = score(sample)  # alone, so that its rounding does not depend on the masks
    # Masks with the same unit and repeat are nested, so each is compared with the one at the previous rate.
    previous_by_chain: dict[tuple[str, int], tuple[int, Sample]] = {}
    for indices in batches:
        copies, sources, changed_masks = [apply_mask(masks[index]) for index in indices], [], []
        for index, copy in zip(indices, copies, strict=True):
            unit, _, repeat = masks[index]
            source_index, source = previous_by_chain.get((unit, repeat), (0, sample))
            sources.append(source_index)
            changed_masks.append(_mark_changed_rows(copy, source))
            if unit != DROP_DOMAIN and can_concatenate:
                previous_by_chain[unit, repeat] = index, copy
        changed_mask, batch_scores = np.concatenate(changed_masks), np.zeros((len(indices), len(sample)))
        if changed_mask.any():
            batch = Sample.concatenate(copies)
            batch_scores.reshape(-1)[changed_mask] = score(batch if changed_mask.all() else batch.take(changed_mask))
        for index, source_index, is_changed, row in zip(indices, sources, changed_masks, batch_scores, strict=True):
            scores[index] = np.where(is_changed, row, scores[source_index])
    return scores


def _mark_changed_rows(masked: Sample, source: Sample) -> Bools:
    """Mark the rows that may differ. The series of ``masked`` are a subset of those of ``source``, or copies."""
    if masked.repeated or masked.time_series.arrays is not source.time_series.arrays:
        return np.ones(len(masked), bool)
    bounds = np.arange(len(masked) + 1, dtype=masked.time_series.patient.dtype)
    series_counts = [np.diff(sample.time_series.patient.searchsorted(bounds)) for sample in (masked, source)]
    is_changed: Bools = series_counts[0] != series_counts[1]
    score_pairs = zip(masked.existing_scores, source.existing_scores, strict=True)
    pairs = [(masked.table.values, source.table.values), *((new.values, old.values) for new, old in score_pairs)]
    for new, old in pairs:
        if new is not old:
            is_changed |= np.atleast_2d((new != old) & ~(np.isnan(new) & np.isnan(old))).any(axis=0)
    return is_changed
