"""The stored record of what a run analysed and fitted. A result of format 1 has none."""

from typing import Literal

from pydantic import Field

from ehrlab.methods.fit_record import FitRecord, Record


class RunRecord(Record):
    """Counts cover the whole sample, held out or not, and have not passed disclosure control."""

    row_count: int  # under a repeated index, of predictions
    person_count: int
    event_count: int  # by the horizon
    censored_count: int  # before the horizon
    competing_count: int  # by the horizon
    code_count: int  # the candidates: codes with a record inside some row's window
    # What ended follow-up if no column of the outcome's settings did.
    follow_up_end: Literal["source", "last-record", "end-of-data"] | None
    bootstrap_sample_count: int
    has_custom_folds: bool  # passed to ``run``, in place of the study's own
    duplicate_of_baseline: str | None  # a method whose held-out scores are those of the plain baseline
    fits: dict[str, FitRecord]  # of each final model, by method label, including the comparators
    # By method label, the ``Attribution.estimate_kind`` of any fold that has one.
    shap_estimates: dict[str, str] = Field(default_factory=dict)
