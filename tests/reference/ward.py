"""A simulated ward, and its alert metrics computed by stepping through the hours one patient at a time."""

import numpy as np
from scipy.special import expit

from ehrlab.evaluation.alerts import MonitoredPatients
from ehrlab.sampling.outcomes import Outcomes

MAX_HOURS = 48


def simulate_ward(patient_count, seed, *, censoring_rate=0.015, whole_hours=False):
    """Return hourly risks with shape (patients, MAX_HOURS), each stay's length, and how it ended."""
    rng = np.random.default_rng(seed)
    severity = rng.normal(size=(patient_count, 1)) + rng.normal(0, 0.2, (patient_count, MAX_HOURS)).cumsum(axis=1)
    is_onset = rng.random(severity.shape) < expit(severity - 5)
    times = np.array(
        [
            np.where(is_onset.any(axis=1), is_onset.argmax(axis=1) + rng.uniform(0.001, 1, patient_count), np.inf),
            rng.exponential(40, patient_count),
            np.minimum(rng.exponential(1, patient_count) / max(censoring_rate, 1e-12), MAX_HOURS),
        ]
    )
    times = np.ceil(times) if whole_hours else times.round(5) + 1e-5 * (times < 1e-5)
    endings = np.array(["event", "discharge", "censored"])[times.argmin(axis=0)]
    return expit(severity + rng.normal(0, 0.5, severity.shape) - 3), times.min(axis=0), endings


def build_monitored_patients(risks, stay_lengths, endings, **limits):
    """Return the ward as ``MonitoredPatients``, and the risk of each row."""
    patient, hour = np.nonzero(np.arange(risks.shape[1]) < stay_lengths[:, None])
    outcomes = Outcomes(endings[patient] == "event", endings[patient] == "discharge", stay_lengths[patient] - hour)
    return MonitoredPatients.from_rows(patient, hour * 1.0, outcomes, patient, **limits), risks[patient, hour]


def run_ward(risks, stay_lengths, endings, threshold, silencing_period, credit_window):
    """Return the alert metrics of stays of whole hours. A censored patient's weight passes to those who remain."""
    remaining, weight = list(range(len(risks))), 1.0
    alert_hours = {patient: [] for patient in remaining}
    alerts = hours = events = alerted = never_alerted = 0
    warnings = []
    for hour in range(MAX_HOURS):
        for patient in remaining:
            hours += weight
            previous = alert_hours[patient]
            if risks[patient, hour] >= threshold and not (previous and hour - previous[-1] < silencing_period):
                alerts += weight
                alerted += weight * (not previous)
                previous.append(hour)
        leaving = [patient for patient in remaining if stay_lengths[patient] == hour + 1]
        remaining = [patient for patient in remaining if patient not in leaving]
        lost = [patient for patient in leaving if endings[patient] == "censored" and hour + 1 < MAX_HOURS]
        for patient in set(leaving) - set(lost):
            never_alerted += weight * (not alert_hours[patient])
            if endings[patient] == "event":
                events += weight
                in_time = [hour + 1 - alert for alert in alert_hours[patient] if hour + 1 - alert <= credit_window]
                warnings += [(max(in_time), weight)] if in_time else []
        weight *= 1 + len(lost) / max(len(remaining), 1)
    detected_weight = sum(weight for _, weight in warnings)
    medians = [
        time
        for time, _ in warnings
        if sum(weight for other, weight in warnings if other < time) <= detected_weight / 2 + 1e-9
        and sum(weight for other, weight in warnings if other > time) <= detected_weight / 2 + 1e-9
    ]
    return {
        "events_alerted": detected_weight / events,
        "median_warning": (min(medians) + max(medians)) / 2,
        "alerts_per_100_days": 2400 * alerts / hours,
        "alerts_per_event": alerts / detected_weight,
        "patients_alerted": alerted / (alerted + never_alerted),
        "warning_bin_1": sum(weight for time, weight in warnings if time <= credit_window / 8) / events,
    }
