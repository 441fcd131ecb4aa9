"""Drop the missingness indicators of a few patients where they would force a ridge penalty on the whole regression."""

import numpy as np

from ehrlab.core.diagnostics import Diagnostics, DiagnosticType
from ehrlab.features.tabular import TableFeatures
from ehrlab.methods.cox.design_matrix import DesignMatrix
from ehrlab.models.linear.base import MIN_EVENTS_PER_COLUMN
from ehrlab.sampling.outcomes import Outcomes

_MAX_RARE_FRACTION = 0.05

INDICATORS_DROPPED = DiagnosticType(
    "cox-missing-indicators-dropped",
    "Too few patients lack {names:list} to estimate an effect of being missing. They take the median or the most "
    "frequent level, without an indicator.",
)


def drop_rare_missing_indicators(
    design_matrix: DesignMatrix, outcomes: Outcomes, diagnostics: Diagnostics
) -> DesignMatrix:
    """Drop each rare indicator whose patients all have the same outcome, since it has no finite coefficient.

    Drop every rare indicator if a cause has ten events for each column only without them.
    """
    table, matrix = design_matrix.blocks[0], design_matrix.matrix
    assert isinstance(table, TableFeatures)
    indices = [index for index, (_, encoding, _) in enumerate(table.sources) if encoding == "missing"]
    is_rare = np.isin(design_matrix.selected_indices, indices) & (matrix.mean(axis=0) <= _MAX_RARE_FRACTION)
    is_dropped = np.zeros(len(is_rare), bool)
    for class_mask in (outcomes.event, ~outcomes.event if outcomes.duration is None else outcomes.competing):
        if class_mask.any():
            max_column_count = class_mask.sum() / MIN_EVENTS_PER_COLUMN
            is_dropped[is_rare] |= ~matrix[np.ix_(class_mask, is_rare)].any(axis=0)
            is_dropped |= is_rare & ((~is_rare).sum() <= max_column_count < len(is_rare))
    if not is_dropped.any():
        return design_matrix
    names = [table.features[index].variable for index in design_matrix.selected_indices[is_dropped]]
    diagnostics.append(INDICATORS_DROPPED(names=names))
    return design_matrix.retain_columns(np.flatnonzero(~is_dropped))
