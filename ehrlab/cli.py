"""The ``ehrlab`` command. Its imports are lazy, so that ``--help`` is fast."""

import argparse
import atexit
import gc
import io
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from ehrlab.core.errors import InputError, format_failure
from ehrlab.core.version import __version__
lazy from ehrlab.audit.audit import format_findings
lazy from ehrlab.dashboard.server.launcher import launch_dashboard
lazy from ehrlab.dashboard.workspace import recovery
lazy from ehrlab.data.database.extract_command import run_extract_command
lazy from ehrlab.pipeline.console_progress import show_progress
lazy from ehrlab.pipeline.data_check import check_study
lazy from ehrlab.pipeline.deciding import decide, withdraw_decision
lazy from ehrlab.pipeline.inference.mismatches import MismatchOverrides
lazy from ehrlab.pipeline.inference.score_command import write_scores
lazy from ehrlab.pipeline.inference.scoring import ScoringOptions
lazy from ehrlab.pipeline.run import run
lazy from ehrlab.report import manuscript
lazy from ehrlab.report.calculator.html_renderer import list_calculator_methods
lazy from ehrlab.report.documents import CALCULATOR_FILE, REPORT_FILE, SLIDES_FILE, present
lazy from ehrlab.results import external_validation, model_updates
lazy from ehrlab.results.alert_metrics import format_alert_sentence
lazy from ehrlab.results.decision import Choice
lazy from ehrlab.results.duplicate_baseline import omit_duplicate_baseline
lazy from ehrlab.results.method_comparison import format_small_sample_notice, format_verdict
lazy from ehrlab.results.result import Result
lazy from ehrlab.results.summary import DISCRIMINATION_METRICS, format_result_metrics
lazy from ehrlab.results.threshold_metrics import format_threshold_sentence
lazy from ehrlab.study import Study

_MINIMUM_COUNT_HELP = "withhold smaller counts (default: the study's)"
_DATABASES_HELP = "a TOML file that names the databases from which cohorts may be extracted"
_SCHEDULER_HELP = "fit models on this Dask cluster, to which patient data then travels"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line ``arguments``. Return 0 on success, 1 if a method failed, 2 on bad input, 130 on Ctrl+C."""
    options = _build_parser().parse_args(arguments)
    atexit.register(gc.freeze)  # or the collections at shutdown scan the libraries' objects, for 0.5 s
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a column name may contain characters that the console cannot encode
    try:
        return options.act(options)
    except InputError as error:
        print(f"ehrlab: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"ehrlab: {error.filename or 'A file'}: {error.strerror}. Check the path and the disk.", file=sys.stderr)
        return 2
    except MemoryError as error:
        print(f"ehrlab: {format_failure(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ehrlab", description="Clinical risk prediction. Alone, it opens the dashboard.")
    parser.add_argument("--version", action="version", version=f"ehrlab {__version__}")
    parser.add_argument(
        "--port", type=int, metavar="N", help="the dashboard's port (default: the first free from 8501)"
    )
    parser.add_argument("--no-browser", action="store_true", help="do not open a browser")
    parser.add_argument(
        "--data-folder",
        type=Path,
        metavar="DIR",
        help="let the dashboard open files in this folder without an upload; the launch address then carries a secret",
    )
    parser.add_argument("--databases", type=Path, metavar="FILE", help=_DATABASES_HELP)
    parser.add_argument("--scheduler", metavar="ADDRESS", help=_SCHEDULER_HELP)
    parser.add_argument("--sign-in", type=Path, metavar="FILE", help="make everyone sign in, as this file sets out")
    parser.add_argument(
        "--host", metavar="ADDRESS", default="127.0.0.1", help="listen here, for other computers (needs --sign-in)"
    )
    parser.set_defaults(act=_handle_dashboard)
    commands = parser.add_subparsers(title="commands")

    _add_extract_parser(commands.add_parser("extract", help="save selected patients from a database as files"))

    check_parser = commands.add_parser("check", help="say how a study's files were read")
    check_parser.add_argument("study", type=Path, metavar="STUDY", help="a study file, such as study.toml")
    check_parser.add_argument("--out", type=Path, metavar="DIR", help="write a tidy patients.csv and events.csv here")
    check_parser.add_argument(
        "--results",
        type=Path,
        metavar="DIR",
        help="share the parsed files with ehrlab run --out DIR, to read them once",
    )
    check_parser.set_defaults(act=_handle_check)

    run_parser = commands.add_parser("run", help="run a study")
    run_parser.add_argument("study", type=Path, metavar="STUDY", help="a study file, such as study.toml")
    run_parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="the folder for the results")
    run_parser.add_argument(
        "--workers", type=_parse_positive_int, metavar="N", help="threads to use (default: one for each core)"
    )
    run_parser.add_argument("--scheduler", metavar="ADDRESS", default=argparse.SUPPRESS, help=_SCHEDULER_HELP)
    run_parser.set_defaults(act=_handle_run)

    score_parser = commands.add_parser("score", help="apply a run's final models to new patients")
    score_parser.add_argument("results", type=Path, metavar="DIR", help="the folder that ehrlab run wrote")
    score_parser.add_argument(
        "--patients", type=Path, metavar="FILE", required=True, help="their patient table, or an export"
    )
    score_parser.add_argument(
        "--events",
        "--joins",
        type=Path,
        metavar="FILE",
        nargs="+",
        action="extend",
        default=[],
        help="their event files and joined tables",
    )
    score_parser.add_argument("--out", type=Path, metavar="FILE", required=True, help="the CSV file for the scores")
    score_parser.add_argument(
        "--index", metavar="WHEN", help="the time of prediction: a date, a number or a column (default: the study's)"
    )
    age_group = score_parser.add_mutually_exclusive_group()
    age_group.add_argument(
        "--age", metavar="COLUMN", nargs="+", action="extend", help="with --index: advance these ages to that time"
    )
    age_group.add_argument(
        "--keep-age", action="store_true", help="with --index: the ages are already those at that time"
    )
    for option, help_text in (
        (
            "--allow-missing",
            "treat these columns, codes, domains or event files as not recorded where they are unusable",
        ),
        ("--accept-units", "these columns or codes are in the study's units, however far their values lie from its"),
    ):
        score_parser.add_argument(option, metavar="NAME", nargs="+", action="extend", default=[], help=help_text)
    score_parser.add_argument(
        "--reasons",
        type=_parse_non_negative_int,
        metavar="N",
        default=100,
        help="explain each method's N highest (default: 100)",
    )
    score_parser.add_argument("--method", metavar="LABEL", help="score with only this method or existing score")
    score_parser.add_argument(
        "--update", choices=("intercept", "slope", "coefficients"), help="score with this update of each model"
    )
    score_parser.set_defaults(act=_handle_score)

    present_parser = commands.add_parser(
        "present", help="write a run's report and PowerPoint slides, of aggregates only"
    )
    present_parser.add_argument("results", type=Path, metavar="DIR", help="the folder that ehrlab run wrote")
    present_parser.add_argument(
        "--out", type=Path, metavar="DIR", required=True, help="write report.html and slides.pptx here"
    )
    present_parser.add_argument("--minimum-count", type=int, metavar="N", help=_MINIMUM_COUNT_HELP)
    present_parser.set_defaults(act=_handle_present)

    manuscript_parser = commands.add_parser("manuscript", help="draft a run's paper in Word, of aggregates only")
    manuscript_parser.add_argument("results", type=Path, metavar="DIR", help="the folder that ehrlab run wrote")
    manuscript_parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write manuscript.docx, methods.txt and tripod-ai.csv here"
    )
    manuscript_parser.add_argument("--minimum-count", type=int, metavar="N", help=_MINIMUM_COUNT_HELP)
    manuscript_parser.set_defaults(act=_handle_manuscript)

    decide_parser = commands.add_parser("decide", help="record the threshold that was agreed")
    decide_parser.add_argument("results", type=Path, metavar="DIR", help="the folder that ehrlab run wrote")
    decide_parser.add_argument("--method", metavar="LABEL", required=True, help="as in metrics.csv")
    decide_parser.add_argument("--threshold", type=float, metavar="X", required=True, help="a risk of 15%% is 0.15")
    decide_parser.add_argument("--high", type=float, metavar="X", help="a second threshold, for low, medium and high")
    decide_parser.add_argument("--scale", choices=("risk", "score"), default="risk", help="(default: risk)")
    decide_parser.add_argument("--reason", metavar="TEXT", required=True, help="why this threshold")
    decide_parser.add_argument("--agreed-by", metavar="TEXT", required=True, help="who agreed to it")
    decide_parser.set_defaults(act=_handle_decide)

    withdraw_parser = commands.add_parser("withdraw", help="withdraw the latest decision, which stays on record")
    withdraw_parser.add_argument("results", type=Path, metavar="DIR", help="the folder that ehrlab run wrote")
    withdraw_parser.set_defaults(act=_handle_withdraw)

    recover_parser = commands.add_parser("recover", help="get studies back after clearing cookies or changing browser")
    recover_parser.set_defaults(act=_handle_recover)
    return parser


def _add_extract_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("database", metavar="NAME", help="a section of the databases file")
    parser.add_argument("--databases", type=Path, metavar="FILE", default=argparse.SUPPRESS, help=_DATABASES_HELP)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="the folder for the extract")
    parser.add_argument("--patients", metavar="TABLE", help="the patient table (default: an OMOP CDM is extracted)")
    parser.add_argument("--id", metavar="COLUMN", help="the patient id (default: inferred from the column names)")
    parser.add_argument("--tables", metavar="TABLE", nargs="+", action="extend", default=[], help="further tables")
    for option, name, quantifier in (("--with", "inclusions", "a"), ("--without", "exclusions", "no")):
        parser.add_argument(
            option,
            dest=name,
            metavar=("TABLE", "CONDITION"),
            nargs="+",
            action="append",
            default=[],
            help=f"only patients with {quantifier} row in TABLE that meets CONDITION; may be repeated",
        )
    parser.set_defaults(act=_handle_extract)


def _parse_non_negative_int(text: str) -> int:
    return 0 if text == "0" else _parse_positive_int(text)


def _parse_positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number from 1 up")
    return int(text)


def _handle_dashboard(options: argparse.Namespace) -> int:
    return launch_dashboard(
        options.port,
        open_browser=not options.no_browser,
        data_directory=options.data_folder,
        databases_path=options.databases,
        scheduler_address=options.scheduler,
        host=options.host,
        sign_in_path=options.sign_in,
    )


def _handle_recover(_: argparse.Namespace) -> int:
    print(*recovery.generate_recovery_links(), sep="\n")
    return 0


def _handle_extract(options: argparse.Namespace) -> int:
    for line in run_extract_command(
        options.database,
        options.databases,
        options.out,
        patient_table=options.patients,
        id_column=options.id,
        tables=options.tables,
        inclusions=options.inclusions,
        exclusions=options.exclusions,
    ):
        print(line)
    return 0


def _handle_check(options: argparse.Namespace) -> int:
    for line in check_study(Study.load(options.study), options.out, options.results):
        print(line)
    return 0


def _handle_score(options: argparse.Namespace) -> int:
    paths = (options.results, options.patients, options.events, options.out)
    age_columns = () if options.keep_age else options.age and tuple(options.age)
    overrides = MismatchOverrides(tuple(options.allow_missing), tuple(options.accept_units))
    for line in write_scores(
        *paths,
        ScoringOptions(options.index, age_columns, overrides),
        explained_count=options.reasons,
        method_label=options.method,
        update_kind=options.update,
    ):
        print(line)
    return 0


def _handle_present(options: argparse.Namespace) -> int:
    result = Result.load(options.results)
    present(result, options.out, minimum_count=options.minimum_count)
    names = f", {SLIDES_FILE} and {CALCULATOR_FILE}" if list_calculator_methods(result) else f" and {SLIDES_FILE}"
    print(f"Wrote {REPORT_FILE}{names} in {options.out}")
    return 0


def _handle_manuscript(options: argparse.Namespace) -> int:
    result = Result.load(options.results)
    if options.minimum_count is not None:
        result = result.replace_report_settings(
            result.study.report.model_dump() | {"minimum_count": options.minimum_count}
        )
    if not options.out:
        print(manuscript.methods_text(result))
        return 0
    manuscript.write_manuscript(result, options.out)
    print((options.out / manuscript.METHODS_FILE).read_text(encoding="utf-8"), end="", flush=True)
    names = f"{manuscript.MANUSCRIPT_FILE}, {manuscript.METHODS_FILE} and {manuscript.CHECKLIST_FILE}"
    print(f"Wrote {names} in {options.out}", file=sys.stderr)  # stdout is only the Methods text
    return 0


def _handle_decide(options: argparse.Namespace) -> int:
    choice = Choice(options.method, options.scale, options.threshold, options.high)
    result = decide(options.results, choice, reason=options.reason, agreed_by=options.agreed_by)
    print(f"Recorded {choice.description}. {format_threshold_sentence(result.study.decisions[-1].figures)}")
    if result.study.is_repeated:
        print(format_alert_sentence(result.study.decisions[-1].figures, result.study))
    return 0


def _handle_withdraw(options: argparse.Namespace) -> int:
    decision = withdraw_decision(options.results).study.decisions[-1]
    print(f"Withdrew the decision of {decision.date}. No threshold is in force.")
    return 0


def _handle_run(options: argparse.Namespace) -> int:
    study = Study.load(options.study)
    logging.getLogger("distributed.client").disabled = True  # it reports a lost scheduler with a traceback
    with show_progress() as report_progress:
        result = run(
            study, out=options.out, workers=options.workers, scheduler=options.scheduler, progress=report_progress
        )
    result = omit_duplicate_baseline(result)
    print(*format_findings(result.details["audit"]), sep="\n")
    print(format_result_metrics(result, DISCRIMINATION_METRICS).to_string(index=False))
    print(format_verdict(result), format_small_sample_notice(result))
    if "external_metrics" in result.details:
        print(f"Second cohort: {external_validation.format_external_headline(result)}")
        print(
            *(table.to_string(index=False) for table in external_validation.format_external_metrics(result)), sep="\n"
        )
        print(
            *(f"Second cohort: {note}\n" for note in external_validation.get_external_diagnostics(result)),
            sep="",
            end="",
        )
    if (rows := result.details.get("updated_metrics")) is not None:
        print(model_updates.describe_updating(study), "Score with one by ehrlab score --update.")
        print(model_updates.format_updated_metrics(rows, result.study).to_string(index=False))
    for method, notes in result.notes.items():
        print(*(f"{method or 'Data'}: {note}\n" for note in notes), sep="", end="")
    print(f"Wrote the results in {options.out}")
    for method, reason in result.failures.items():
        print(f'ehrlab: "{method}" failed. {reason}', file=sys.stderr)
    return 1 if result.failures else 0
