"""The estimate before a run. benchmarks/estimate.py compares it with real runs."""

import re
from dataclasses import replace
from typing import get_args

import pytest
from support.cohorts import SURVIVAL, make_synthetic_cohort, write_study

from ehrlab import InputError, Study, run
from ehrlab.cli import main
from ehrlab.core import memory_limit
from ehrlab.data.cohort import read_cohort
from ehrlab.methods.registry import METHODS
from ehrlab.pipeline import cost_model
from ehrlab.pipeline.populations import build_population
from ehrlab.pipeline.resource_estimation import (
    Workload,
    estimate_resources,
    estimate_within_memory_limit,
    format_duration,
)
from ehrlab.sampling.selection import select_sample

PATIENTS, EVENTS = make_synthetic_cohort()
PUBLISHED_METHODS = [{"name": name} for name, method in METHODS.items() if method.paper]


def plan_run(directory, **sections):
    study = write_study(directory, PATIENTS, EVENTS, SURVIVAL, {"methods": PUBLISHED_METHODS}, **sections)
    cohort = read_cohort(study.data, study.directory)
    full_population = build_population(cohort, select_sample(cohort, study))
    return study, Workload.from_selection(cohort, full_population.selection, study), full_population


@pytest.mark.parametrize(
    "validation",
    [{"folds": 3, "repeats": None}, {"test_share": 0.25}, {"holdout": {"column": "sex", "value": "f"}}],
)
def test_workload_counts_the_tasks_of_a_run(tmp_path, validation):
    study, workload, full_population = plan_run(tmp_path, validation=validation)
    assert (workload.fold_count * workload.repeat_count + 1) * len(study.compared) == len(full_population.tasks)
    assert workload.mask_count == len(full_population.tasks[0].masks)
    assert workload.test_fraction == pytest.approx(full_population.tasks[0].test_mask.mean(), abs=0.02)
    assert (workload.shape.record_count, workload.shape.series_count) == (
        len(EVENTS),
        EVENTS.groupby(["patient_id", "code"]).ngroups,
    )


def test_more_work_never_costs_less_and_every_model_has_a_rate(tmp_path):
    study, workload, _ = plan_run(tmp_path)
    for method in METHODS.values():
        cost_sections = cost_model.load_cost_file(cost_model.get_cost_file(method()))
        for model in get_args(method.model_fields["model"].annotation):
            assert (
                not method.paper
                or cost_model.format_variant_key(method(model=model, preset="paper")) in cost_sections["multiples"]
            )
            single_method_study = study.model_copy(update={"methods": (method(model=model),)})
            base_estimate = estimate_resources(single_method_study, workload, 2)
            for larger_workload in (
                workload.scale_patients(100),  # ten times as many can cost less, since they need fewer inner folds
                replace(workload, repeat_count=5),
                replace(workload, mask_count=50),
                replace(workload, fold_count=10),
            ):
                larger_estimate = estimate_resources(single_method_study, larger_workload, 2)
                assert larger_estimate.seconds > base_estimate.seconds > 0
                assert larger_estimate.memory_bytes >= base_estimate.memory_bytes > 0


def test_threads_are_reduced_first_and_the_suggested_size_fits(tmp_path, monkeypatch):
    study, workload, _ = plan_run(tmp_path)
    workload = workload.scale_patients(2000)
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: estimate_resources(study, workload, 3).memory_bytes)
    assert estimate_within_memory_limit(study, workload, 16).thread_count == 3
    monkeypatch.setattr(
        memory_limit, "get_memory_limit", lambda: estimate_resources(study, workload, 1).memory_bytes * 0.6
    )
    with pytest.raises(InputError, match="To make it fit") as error:
        estimate_within_memory_limit(study, workload, 16)
    patients = int(re.search(r"about ([\d,]+) of the patients", str(error.value))[1].replace(",", ""))
    assert (
        estimate_within_memory_limit(
            study, workload.scale_patients(patients / workload.shape.patient_count), 16
        ).thread_count
        >= 1
    )
    assert patients > 0.2 * workload.shape.patient_count


def test_a_run_that_cannot_fit_is_refused_before_any_fit(tmp_path, monkeypatch, capsys):
    plan_run(tmp_path)
    monkeypatch.delattr("ehrlab.pipeline.tasks._fit_task")
    for limit, expected_message in (
        ("0.05", "This run needs about"),
        ("0.00001", "events.csv holds"),
        ("lots", "gigabytes"),
    ):
        monkeypatch.setenv(memory_limit.MEMORY_LIMIT_VARIABLE, limit)
        assert main(["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]) == 2
        assert expected_message in capsys.readouterr().err
        with pytest.raises(InputError, match=expected_message):
            run(Study.load(tmp_path / "study.toml"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("cgroup_list", "limits"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}),
        ("4:memory:/docker/abc\n1:cpu:/", {"memory/memory.limit_in_bytes": 5000}),
        ("4:memory:/job", {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/job/memory.limit_in_bytes": 5000}),
    ],
)
def test_a_cgroup_memory_limit_applies(tmp_path, monkeypatch, cgroup_list, limits):
    for name, text in (
        {"proc/self/cgroup": cgroup_list} | {f"sys/fs/cgroup/{n}": v for n, v in limits.items()}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory_limit, "_ROOT", tmp_path)
    assert memory_limit.get_memory_limit() == 5000


def test_times_are_rounded():
    formatted = [format_duration(seconds) for seconds in (0.3, 43, 100, 1400, 7000, 400_000)]
    assert formatted == ["2 seconds", "45 seconds", "2 minutes", "25 minutes", "2 hours", "5 days"]
