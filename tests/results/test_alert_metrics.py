"""Alerts in a study with a repeated index: in its decision, its documents and their disclosure control."""

import numpy as np
import pandas as pd
import pytest
from reference.ward import build_monitored_patients, simulate_ward
from support.cohorts import make_synthetic_cohort, write_study

import ehrlab
from ehrlab.evaluation.alerts import AlertPeriods, compute_alert_metrics
from ehrlab.pipeline.deciding import decide
from ehrlab.pipeline.inference.score_command import write_scores
from ehrlab.pipeline.inference.scoring import ScoringOptions
from ehrlab.report.disclosure.alert_figures import select_publishable_alerts, select_spaced_alerts
from ehrlab.report.disclosure.cell_suppression import compute_patient_fractions
from ehrlab.report.disclosure.cohort_counts import OutcomeCounts
from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
from ehrlab.report.explorer_data import build_controlled_explorer_data
from ehrlab.report.slides import build_slides
from ehrlab.results.alert_comparison import compare_alerts, compare_alerts_by_subgroup, compare_at_equal_alert_rate
from ehrlab.results.alert_metrics import compute_alert_table, format_alert_sentence
from ehrlab.results.decision import Choice, get_decision_choice, record_decision

PATIENTS, EVENTS = make_synthetic_cohort(200)
PATIENTS["discharged"] = 1 - PATIENTS["event"]  # no censoring, so every weight is 1


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    study = write_study(
        tmp_path_factory.mktemp("alerts"),
        PATIENTS,
        EVENTS,
        outcome={"event": "event", "time": "time", "competing": "discharged"},
        window={"index": {"start": 100, "every": 10, "until": 205}, "horizon": 30},
        validation={"folds": 2},
        masking={"rates": []},
        report={"silencing_period": 25},
        methods=[{"name": "cox"}],
    )
    result = ehrlab.run(study, out=study.directory / "results", workers=1, report=False)
    choice = Choice("cox", "risk", float(f"{result.predictions['risk'].quantile(0.8):.2g}"))
    decide(study.directory / "results", choice, reason="Capacity", agreed_by="The ward")
    return record_decision(result, choice, reason="Capacity", agreed_by="The ward")


def test_recorded_figures_match_a_count_from_the_predictions(result):
    decision, patients = result.study.decisions[0], PATIENTS.set_index("patient_id")
    alerts = {}
    for patient, time in result.predictions.query("risk >= @decision.threshold")[["patient_id", "index"]].to_numpy():
        if patient not in alerts or time - alerts[patient][-1] >= 25:
            alerts.setdefault(patient, []).append(time)
    event_times = patients.query("event == 1 and time <= 200 + 120")["time"]
    warnings = [
        max((time - alert for alert in alerts.get(patient, []) if time - alert <= 120), default=0)
        for patient, time in event_times.items()
    ]
    expected = {
        "events_alerted": np.count_nonzero(warnings) / len(warnings),
        "median_warning": np.median([warning for warning in warnings if warning]),
        "alerts_per_100_days": 100 * sum(map(len, alerts.values())) / (patients["time"].clip(upper=210) - 100).sum(),
        "patients_alerted": len(alerts) / len(patients),
    }
    assert {name: decision.figures[name] for name in expected} == pytest.approx(expected)


def test_time_and_events_after_eligibility_ends_are_not_counted(tmp_path):
    """Age advances, so those who are 69.8 at the origin have a row at day 0 only, and the others at all ten."""
    patients = pd.DataFrame({"patient_id": range(200), "age": np.resize([69.8, 40, 50, 60], 200), "time": 1000.0})
    patients["event"] = np.resize([1, 1, 0, 1, 1, 0, 1, 0], 200)
    study = write_study(
        tmp_path,
        patients,
        outcome={"event": "event", "time": "time"},
        window={"index": {"every": 100}, "horizon": 100},
        cohort={"include": [{"column": "age", "below": 70}]},
        audit={"confirmed": ["age"]},
        validation={"folds": 2},
        masking={"rates": []},
        methods=[{"name": "cox"}],
    )
    row = compute_alert_table(ehrlab.run(study, workers=1), "cox", "risk", 0, AlertPeriods(0, 400)).iloc[0]
    assert row[["alerts_per_100_days", "events_alerted", "event_count"]].tolist() == pytest.approx([1, 1, 75])


def test_flags_apply_the_silencing_period_of_the_decision(result, tmp_path):
    EVENTS.assign(time=EVENTS["time"] * 2).to_csv(tmp_path / "events.csv", index=False)
    PATIENTS.drop(columns=["time", "event", "discharged"]).to_csv(tmp_path / "patients.csv", index=False)
    files = (tmp_path / "patients.csv", [tmp_path / "events.csv"], tmp_path / "scores.csv")
    list(write_scores(result.study.directory / "results", *files, ScoringOptions(), explained_count=0))
    flags = pd.read_csv(tmp_path / "scores-flags.csv").sort_values(["patient_id", "index"])
    expected, previous = [], {}
    for patient, time, is_flagged in flags[["patient_id", "index", "flagged"]].to_numpy():
        expected.append(int(is_flagged and time - previous.get(patient, -np.inf) >= 25))
        previous |= {patient: time} if expected[-1] else {}
    assert flags["alert"].tolist() == expected
    assert 0 < sum(expected) < flags["flagged"].sum()


def test_subgroups_divide_the_alerts(result):
    choice, periods = get_decision_choice(result.study.decisions[0]), AlertPeriods(25, 120)
    table = compare_alerts_by_subgroup(result, [choice], "sex", periods)
    counts = ["patient_count", "event_count", "alerted_count", "caught_count"]
    assert table[counts].sum().tolist() == compare_alerts(result, [choice], periods)[counts].iloc[0].tolist()


def test_equal_workload_is_an_equal_alert_rate(result):
    table = compare_at_equal_alert_rate(result, get_decision_choice(result.study.decisions[0]), AlertPeriods(25, 120))
    first_rate, comparator_rate = table["alerts_per_100_days"]
    assert 0.8 * first_rate < comparator_rate <= first_rate


def test_the_slider_of_the_report_starts_at_the_recorded_alerts(result):
    data = build_controlled_explorer_data(DisclosureControlledResult(result))
    expected = f"{result.study.decisions[0].figures['events_alerted']:.1%} of events have an alert in time"
    assert data["alerts"]["sentences"][data["start"]].startswith(expected)


def test_no_two_stops_differ_by_a_small_count():
    patients, values = build_monitored_patients(*simulate_ward(900, 0, censoring_rate=0))
    table = compute_alert_metrics(patients, values, np.geomspace(0.005, 0.9, 60), AlertPeriods(6, 24), days_per_unit=1)
    rows = pd.DataFrame(
        stop.row for stop in select_spaced_alerts(table.assign(silencing_period=6, credit_window=24), 11)
    )
    detected, alerted = rows["events_alerted"] * table["event_count"], rows["patients_alerted"] * 900
    gaps = [np.diff(np.unique(counts.dropna().round())) for counts in (detected, alerted, alerted - detected)]
    assert np.concatenate(gaps).min() >= 11


def test_slides_keep_the_periods_of_the_decision(result):
    slides = build_slides(DisclosureControlledResult(result.replace_report_settings({"silencing_period": 0})))
    slide = next(slide for slide in slides if slide.topic == "Alerts")
    assert f"{result.study.decisions[0].figures['events_alerted']:.0%} of events" in slide.title
    assert "silences the next for 25 days" in slide.bullet_points[0]


def test_a_threshold_without_alerts_can_be_recorded(result):
    figures = record_decision(result, Choice("cox", "risk", 1), reason="a", agreed_by="b").study.decisions[-1].figures
    assert format_alert_sentence(figures, result.study) == "No alert is raised."


def test_documents_count_patients_and_not_predictions(result):
    assert DisclosureControlledResult(result).test_counts.patients == "200"


def test_a_patient_whose_last_prediction_is_censored_counts_as_without_the_event():
    rows = pd.DataFrame({"patient_id": [*"aabbc"], "index": range(5), "outcome": [0, 1, 0, np.nan, np.nan]})
    assert OutcomeCounts.from_predictions(rows, 1).published_counts[:4] == (3, 1, 1, 1)


def test_many_rows_of_one_patient_count_as_one():
    rows = pd.DataFrame({"patient_id": [*"aaaab"], "index": range(5), "repeat": 0, "outcome": [0, 0, 1, 1, 1]})
    assert compute_patient_fractions(rows).tolist() == [0.5, 0.5, 0.5, 0.5, 1]


def test_no_published_figure_rests_on_a_small_count():
    patients, values = build_monitored_patients(*simulate_ward(300, 0, censoring_rate=0))
    table = compute_alert_metrics(patients, values, np.geomspace(0.005, 0.9, 40), AlertPeriods(6, 24), days_per_unit=1)
    counts = []
    for _, row in table.assign(silencing_period=6, credit_window=24).iterrows():
        alerts = select_publishable_alerts(row, 11)
        counts += [fraction * row["event_count"] for fraction in alerts.warning_fractions]
        for name, total in (("events_alerted", row["event_count"]), ("patients_alerted", 300)):
            counts += [alerts.row[name] * total, (1 - alerts.row[name]) * total] if name in alerts.row else []
    assert min(filter(None, np.round(counts))) >= 11
