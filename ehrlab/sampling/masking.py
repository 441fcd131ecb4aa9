"""Mask a fraction of each patient's data, to measure robustness to missingness.

A mask is derived from a hash of the seed, the patient and the code. Masks are therefore nested as the rate increases,
identical for every method, and independent of the other rows in the sample.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints, Texts
from ehrlab.data import column_roles
from ehrlab.data.parsing.type_inference import Column
from ehrlab.formulas.values import Value
from ehrlab.sampling.column_table import ColumnLayout
from ehrlab.sampling.repeated_rows import TIME_COLUMN
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.window import DECIMALS
from ehrlab.settings import MaskingSettings

# (unit, rate, repeat index), or (DROP_DOMAIN, domain name, 0) to remove a domain for all patients.
Mask = tuple[str, float | str, int]
NO_MASK: Mask = ("code", 0.0, 0)
DROP_DOMAIN = "lost"
DELAY = "late"  # (DELAY, age, 0) hides the records that are younger than age
PATIENT_TABLE_DOMAIN = ""  # pseudo-domain: the patient table except age and sex
MAX_MASKED_DOMAINS = 12


def list_masks_at_rate(rate: float, settings: MaskingSettings) -> list[Mask]:
    repeats = 1 if settings.unit == "recent" else settings.repeats  # "recent" is deterministic
    return [(settings.unit, rate, repeat) for repeat in range(repeats)] if rate else [NO_MASK]


def list_masks(sample: Sample, settings: MaskingSettings) -> list[Mask]:
    """List the study's masks, starting with ``NO_MASK``. Any nonzero rate adds a mask for each of the largest
    domains."""
    rate_masks = [mask for rate in sorted({0.0, *settings.rates}) for mask in list_masks_at_rate(rate, settings)]
    if len(rate_masks) == 1 or not len((sample := sample.collapse_to_patients()).time_series):
        return rate_masks
    sizes = pd.Series(sample.time_series.count_by_code()).groupby(sample.time_series.codes.domains).sum()
    domains = [
        *sizes[sizes > 0].nlargest(MAX_MASKED_DOMAINS).index,
        *([PATIENT_TABLE_DOMAIN] if _has_maskable_columns(sample) else []),
    ]
    return rate_masks + [(DROP_DOMAIN, domain, 0) for domain in domains]


def map_delays_to_masks(sample: Sample, settings: MaskingSettings, gap: float) -> dict[float, Mask]:
    """Return the mask of each delay, if there are records. The window ends ``gap`` before the index."""
    parts = (sample, sample.variable_inputs or sample)
    delays = sorted(settings.delays) if any(part.time_series.record_count for part in parts) else []
    return {delay: (DELAY, round(delay - gap, DECIMALS), 0) if delay > gap else NO_MASK for delay in delays}


def hash_texts(texts: Sequence[str] | Texts, seed: int) -> Ints:
    return pd.util.hash_array(np.asarray(texts, dtype=object), hash_key=f"{seed:016d}", categorize=False)


def _hash_to_uniform(patient: Ints, item: Ints) -> Floats:
    # The multiplier breaks the symmetry between a patient and a code with the same name.
    return (pd.util.hash_array(patient * np.uint64(3) + item) >> np.uint64(11)) / 2.0**53


def make_masker(sample: Sample, seed: int, get_window_length: Callable[[], float]) -> Callable[[Mask], Sample]:
    """Return a function that applies a mask to ``sample``. ``get_window_length`` is called only for "recent".

    If the sample has no records, the unit is always a table cell, and age and sex are never masked. Variables are
    recomputed from their masked inputs.
    """
    if sample.variable_inputs is None:
        return _make_direct_masker(sample, seed, get_window_length, has_records=sample.time_series.record_count > 0)
    parts = (sample, sample.to_input_sample())
    has_records = any(part.time_series.record_count for part in parts)
    mask_sample, mask_inputs = (
        _make_direct_masker(part, seed, get_window_length, has_records=has_records, categories=categories)
        for part, categories in zip(parts, ({}, _map_codes_to_categories(sample)), strict=True)
    )

    def apply_mask(mask: Mask) -> Sample:
        if mask == NO_MASK:
            return sample
        masked = mask_sample(mask).recompute_variables(mask_inputs(mask))
        return replace(masked, columns=tuple(map(_restore_levels, masked.columns, sample.columns, strict=True)))

    return apply_mask


def _map_codes_to_categories(sample: Sample) -> dict[tuple[str, str], str]:
    """Map the domain and code of each rolled-up code to the family of its category, so that both share a mask."""
    codes = sample.time_series.codes
    if "members" not in codes.table:
        return {}
    rows = zip(codes.table["domain"], codes.table["members"], codes.families["code"], strict=True)
    return {(domain, member): family for domain, members, family in rows for member in members}


def _restore_levels(column: Column, original: Column) -> Column:
    """Encode ``column`` with the levels of ``original``, so that masked copies can be concatenated."""
    if column.levels == original.levels:
        return column
    indices = pd.Index(original.levels or ()).get_indexer(column.levels or ())
    return replace(original, values=Value(column.values).map_levels(np.where(indices < 0, np.nan, indices)))


def _make_direct_masker(
    sample: Sample,
    seed: int,
    get_window_length: Callable[[], float],
    *,
    has_records: bool,
    categories: Mapping[tuple[str, str], str] = frozendict(),
) -> Callable[[Mask], Sample]:
    time_series, codes = sample.time_series, sample.time_series.codes

    @cache
    def draw_uniforms(unit: str, repeat: int) -> Floats:
        key = seed + repeat * 2**31
        patient = hash_texts(sample.patient_ids, key)
        if unit == "cell":
            return _hash_to_uniform(patient, hash_texts(sample.table.layout.keys, key)[:, None])
        families = codes.families["domain" if unit == "domain" else "code"]
        if categories and unit == "code":
            pairs = zip(codes.table["domain"], codes.table["code"], strict=True)
            families = np.array(list(map(categories.get, pairs, families, strict=True)), object)
        item = hash_texts(families, key)
        if unit != "record":
            return _hash_to_uniform(patient[time_series.patient], item[time_series.code])
        series_indices, record_indices = time_series.record_indices
        record_ranks = (record_indices - time_series.arrays.offsets[time_series.series_index][series_indices]).astype(
            np.uint64
        )
        return _hash_to_uniform(
            patient[time_series.patient][series_indices], item[time_series.code][series_indices] + record_ranks
        )

    def apply_mask(mask: Mask) -> Sample:
        unit, rate, repeat = mask
        if isinstance(rate, str):
            if rate == PATIENT_TABLE_DOMAIN:
                return _filter_cells(sample, np.zeros((len(sample.columns), len(sample)), bool))
            return replace(
                sample, time_series=time_series.filter_series((codes.domain_array != rate).take(time_series.code))
            )
        if not rate:
            return sample
        if not has_records:
            return _filter_cells(sample, draw_uniforms("cell", repeat) >= rate)
        if unit in ("code", "domain"):
            return replace(sample, time_series=time_series.filter_series(draw_uniforms(unit, repeat) >= rate))
        if unit == "record":
            return replace(sample, time_series=time_series.filter_records(draw_uniforms(unit, repeat) >= rate))
        age = time_series.arrays.age[time_series.record_indices[1]]
        if unit == DELAY:
            return replace(sample, time_series=time_series.filter_records(~(age < rate)))
        recent = ~np.isnan(age) if rate == 1 else age < rate * get_window_length()
        return replace(sample, time_series=time_series.filter_records(~recent))

    return apply_mask


def _has_maskable_columns(sample: Sample) -> bool:
    parts = (sample, sample.to_input_sample()) if sample.variable_inputs else (sample,)
    return not all(_mark_exempt_columns(part.table.layout, _list_variable_names(sample)).all() for part in parts)


def _list_variable_names(sample: Sample) -> tuple[str, ...]:
    return tuple(variable.name for variable in sample.variable_inputs.definitions) if sample.variable_inputs else ()


@lru_cache(maxsize=8)
def _mark_exempt_columns(layout: ColumnLayout, variable_names: tuple[str, ...]) -> Bools:
    """Mark the columns that are never masked. A variable is instead recomputed from its masked inputs."""
    exempt_names = {*variable_names, *column_roles.find_role_columns("age or sex", layout.names), TIME_COLUMN}
    return np.array([name in exempt_names for name in layout.names], bool)


def _filter_cells(sample: Sample, keep_mask: Bools) -> Sample:
    table = sample.table
    keep_mask = keep_mask | _mark_exempt_columns(table.layout, _list_variable_names(sample))[:, None]
    return replace(sample, columns=table.with_values(np.where(keep_mask, table.values, np.nan)))
