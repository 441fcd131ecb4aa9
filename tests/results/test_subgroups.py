"""User-defined subgroups, differences between subgroups, masking counts and provenance labels."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from support.cohorts import BINARY, make_synthetic_cohort, write_study

import ehrlab
from ehrlab.evaluation.confidence_intervals import WeightedPatients
from ehrlab.evaluation.subgroups import compute_subgroup_differences, estimate_subgroup_rates
from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
from ehrlab.report.html_report import render_report_html
from ehrlab.results import masking, subgroups, threshold_comparison
from ehrlab.results.decision import Choice, record_decision
from ehrlab.results.provenance import Provenance

PATIENTS, EVENTS = make_synthetic_cohort(400)
INDEX = np.arange(len(PATIENTS))
PATIENTS = PATIENTS.assign(
    sex=(PATIENTS["sex"] == "m").astype(float),
    smoker=np.where(INDEX % 3, "N", "Y"),
    site=np.where(INDEX < 3, "Zebulon", np.where(INDEX < 200, "north", [f"site {i % 20}" for i in INDEX])),
    points=PATIENTS["age"] // 10,
)
METHOD = "cox:last"


def run_study(directory, **sections):
    data = {"exclude": ["time", "site"], "existing_scores": [{"column": "points"}]}
    settings = {"methods": [{"name": "cox", "model": "last"}], "validation": {"folds": 2}, "data": data}
    return ehrlab.run(
        write_study(directory, PATIENTS, EVENTS, BINARY, settings, sections, masking={"rates": [0.6]}), workers=1
    )


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return run_study(tmp_path_factory.mktemp("cohort"))


def test_independent_rates_differ_by_newcombes_interval():
    """Newcombe 1998, Statistics in Medicine 17:873, Table II (a), method 10: 56/70 - 48/80."""
    flagged = np.repeat([1.0, 0, 1, 0], [56, 14, 48, 32])
    patients = WeightedPatients(np.ones(150, bool), np.ones(150), np.arange(150))
    rates = estimate_subgroup_rates(flagged, patients, {"a": np.arange(70), "b": np.arange(70, 150)}, "b")
    difference = compute_subgroup_differences(rates, "b").set_index("metric").loc["sensitivity"]
    assert difference[["value", "low", "high"]].tolist() == pytest.approx([0.2, 0.0524, 0.3339], abs=1e-4)


def test_difference_interval_accounts_for_people_in_both_groups():
    rng = np.random.default_rng(0)
    first = rng.random(2000) < 0.5
    second = np.where(rng.random(2000) < 0.8, first, rng.random(2000) < 0.4)
    patients = WeightedPatients(np.ones(4000, bool), np.ones(4000), np.tile(np.arange(2000), 2))
    rates = estimate_subgroup_rates(
        np.r_[first, second] * 1.0, patients, {"a": np.arange(2000), "b": np.arange(2000, 4000)}, "a"
    )
    difference = compute_subgroup_differences(rates, "a").set_index("metric").loc["sensitivity"]
    paired_error = np.std(second * 1.0 - first) / np.sqrt(2000)
    assert difference["high"] - difference["low"] == pytest.approx(2 * norm.ppf(0.975) * paired_error, rel=0.01)


def test_case_control_precision_interval_matches_sampling_variance():
    rng, case = np.random.default_rng(1), np.arange(800) < 400
    patients, estimates = WeightedPatients(case, np.where(case, 0.2, 1.8), np.arange(800), is_case_control=True), []
    for _ in range(300):
        members = {"a": np.flatnonzero(rng.random(800) < 0.3)}
        rates = estimate_subgroup_rates(1.0 * (rng.random(800) < np.where(case, 0.9, 0.7)), patients, members)
        estimates.append(rates.iloc[-1][["value", "low", "high"]].to_numpy(float))
    value, low, high = np.transpose(estimates)
    assert np.mean(high - low) == pytest.approx(2 * norm.ppf(0.975) * value.std(), rel=0.12)


def test_custom_cut_points_match_direct_computation(result):
    regrouped = result.replace_report_settings({"groupings": [{"column": "age", "cut_points": [55, 62.5]}]})
    rows = result.get_method_rows("predictions", METHOD).merge(PATIENTS, on="patient_id")
    choice = Choice(METHOD, "score", rows["score"].median())
    table = subgroups.evaluate_subgroups(regrouped, choice, "age").set_index(["subgroup", "metric"])["value"]
    bands = {"under 55": "age < 55", "55 to under 62.5": "55 <= age < 62.5", "62.5 or more": "age >= 62.5"}
    assert table.index.unique("subgroup").tolist() == list(bands)
    for name, condition in bands.items():
        band = rows.query(condition)
        assert table[name, "flagged_count"] == (band["score"] >= choice.threshold).sum()
        assert table[name, "patients"] == len(band)
    young, middle = rows.query(bands["under 55"]), rows.query(bands["55 to under 62.5"])
    partition = subgroups.partition_patients(regrouped, "age")
    differences = compute_subgroup_differences(
        subgroups.compute_subgroup_accuracy(regrouped, METHOD, partition, "under 55"), "under 55"
    )
    expected = roc_auc_score(middle["outcome"], middle["score"]) - roc_auc_score(young["outcome"], young["score"])
    assert differences["value"].iloc[0] == pytest.approx(expected)
    report = DisclosureControlledResult(
        record_decision(regrouped, choice, reason="Capacity", agreed_by="The team")
    ).subgroups["age"]
    assert report["Subgroup"].tolist() == list(bands)
    assert "Sensitivity" in report


def test_binary_columns_keep_their_labels(result):
    assert list(subgroups.assign_groups(result, "sex").categories) == ["0", "1"]
    assert subgroups.assign_groups(result, "smoker").value_counts().to_dict() == {"N": 266, "Y": 134}


def test_merged_levels_reach_the_report_without_the_name_of_a_rare_one(result):
    small_sites = [f"site {number}" for number in range(20)]
    merged_levels = {"Zebulon + north": ["Zebulon", "north"], "Small sites": small_sites}
    regrouped = result.replace_report_settings({"groupings": [{"column": "site", "merged_levels": merged_levels}]})
    assert subgroups.assign_groups(regrouped, "site").value_counts().to_dict() == dict.fromkeys(merged_levels, 200)
    assert set(DisclosureControlledResult(regrouped).subgroups["site"]["Subgroup"]) == {
        "(a rare code or value) + north",
        "Small sites",
    }
    report = render_report_html(regrouped, Provenance({"study": "<Liver>"}, is_outdated=True))
    assert "Zebulon" not in report
    assert "after this run · Study: &lt;Liver&gt;" in report


def test_a_result_without_raw_values_merges_its_stored_groups_and_ignores_cut_points(result):
    details = {name: table for name, table in result.details.items() if name != "raw_groupings"}
    quartiles = list(details["groupings"]["age"].cat.categories)
    grouping = {"column": "age", "cut_points": [50], "merged_levels": {" + ".join(quartiles[:2]): quartiles[:2]}}
    format_1_result = ehrlab.Result(**vars(result) | {"details": details}).replace_report_settings(
        {"groupings": [grouping]}
    )
    assert len(subgroups.assign_groups(format_1_result, "age").categories) == 3
    # cut points are rounded, so they reveal no patient's value
    assert DisclosureControlledResult(format_1_result).subgroups["age"]["Subgroup"].iloc[0].count("about") == 2


def test_precision_is_omitted_without_a_prevalence(result):
    for design, expected in (("cohort", True), ("case-control", False)):
        outcome = result.study.outcome.model_copy(update={"design": design})
        sampled = ehrlab.Result(**vars(result) | {"study": result.study.model_copy(update={"outcome": outcome})})
        assert (
            "Precision"
            in subgroups.format_subgroup_metrics(
                subgroups.evaluate_subgroups(sampled, Choice(METHOD, "score", 0), "sex")
            )
        ) is expected


def test_with_a_prevalence_masking_counts_the_sampled_events(tmp_path):
    result = run_study(tmp_path, outcome={"prevalence": 0.002})
    rows, masks = (
        result.get_method_rows("predictions", METHOD),
        result.get_method_rows("masks", METHOD).query("rate == 0.6"),
    )
    choice, case = Choice(METHOD, "score", rows["score"].median()), rows["outcome"] == 1
    before, after = (
        rows["score"] >= choice.threshold,
        result.get_masked_predictions(masks, "score")[0] >= choice.threshold,
    )
    changed = before != after
    table = masking.format_masking_by_rate(
        result, METHOD, masking.count_reclassifications(result, choice, "rate")
    ).set_index("Tests and codes hidden")
    assert table["Events newly missed"]["60%"].startswith(f"{(case & before & ~after).sum()} of {case.sum()} ")
    expected = 1000 * (0.002 * changed[case].mean() + 0.998 * changed[~case].mean())
    assert table["Patients who change side"]["60%"].startswith(f"{expected:.0f} of 1,000 ")
    by_sex = threshold_comparison.compare_by_subgroup(result, [choice], "sex")
    assert (
        by_sex["precision_low"].tolist()
        == subgroups.evaluate_subgroups(result, choice, "sex").query("metric == 'precision'")["low"].tolist()
    )


def test_existing_score_has_no_masking_metrics(result):
    choice = Choice("points, as supplied", "score", 6)
    assert set(masking.get_masking_metrics(result)["method"]) == {METHOD, "Plain baseline"}
    assert threshold_comparison.compare_under_masking(result, [choice], 0.6).empty
    assert "was not tested" in render_report_html(
        record_decision(result, choice, reason="In use", agreed_by="The team")
    )


def test_provenance_names_files_and_labels_tables():
    provenance = Provenance({"study": "Liver/β 2", "method": "Cox", "threshold": "score ≥ -1.5"}, is_outdated=True)
    assert provenance.format_file_name("roc.csv") == "Liver-β-2_roc_Cox_score-from-minus-1.5_OUT-OF-DATE.csv"
    table = provenance.label_table(pd.DataFrame({"Method": ["a", "b"]}))
    assert list(table) == ["Method", "study", "threshold", "warning"]
    assert table["study"][1] == "Liver/β 2"
    names = {Provenance({"patient": "é" * 200 + suffix}).format_file_name("records.csv") for suffix in "12"}
    assert len(names) == 2
    assert max(len(name.encode()) for name in names) < 60
