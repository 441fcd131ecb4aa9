"""The Methods text of ``progressive-rf``."""

from ehrlab.methods.progressive_forest import training
from ehrlab.methods.progressive_forest.config import ProgressiveForestConfig
from ehrlab.report.manuscript.model_descriptions import (
    MethodDescription,
    get_fit,
    quote_method,
    select_final_diagnostics,
)
from ehrlab.report.manuscript.sections import Citation
from ehrlab.report.manuscript.study_design import has_code_predictors
from ehrlab.report.phrases import join_sentences
from ehrlab.results.result import Result
from ehrlab.results.summary import format_period

_LEARNER_PHRASES = {
    "forest": "a random forest",
    "tree": "a decision tree",
    "logistic": "a penalised logistic regression",
    "bayes": "a naive Bayes classifier",
    "network": "a neural network",
    "ensemble": "an ensemble of a random forest, a decision tree, a logistic regression, naive Bayes and a neural "
    "network, weighted by their inner AUROC,",
}


def _describe_model(result: Result, config: ProgressiveForestConfig) -> str:
    length_phrase = (
        f" of {format_period(config.step_length, result.study.data.time_unit)}" if config.step_length else ""
    )
    if not has_code_predictors(result):
        codes_phrase = " alone"
    elif config.features == "averaging" or select_final_diagnostics(result, config, training.NO_STEPS):
        codes_phrase = " and each code's mean or count over the whole window"
    else:
        codes_phrase = (
            f", each code's mean or count in {config.steps} steps of time{length_phrase}, and the changes between steps"
        )
    return join_sentences(
        f"was {_LEARNER_PHRASES[config.model]} fitted in each of {training.BAG_COUNT} bags, on the patient table's "
        f"columns{codes_phrase}.",
        "Its hyperparameters were searched by inner cross-validation in each bag."
        if config.preset == "paper" and config.model != "bayes"
        else "",
        "Its score was the share of bags that voted for the event."
        if config.vote
        else "Its score was the bags' mean probability.",
    )


def _describe_balancing(result: Result, config: ProgressiveForestConfig) -> str:
    return "learned from bags with as many controls as cases."


def _describe_imputation(result: Result, config: ProgressiveForestConfig) -> str:
    fit, has_steps = get_fit(result, config), not select_final_diagnostics(result, config, training.NO_STEPS)
    if not (fit and fit.code_count and has_steps and config.features == "progressive"):
        return ""
    return (
        f"In {quote_method(result, config)}, any step without a value of a measurement was filled by linear "
        "interpolation or extrapolation from the patient's other steps."
    )


DESCRIPTION = MethodDescription(
    _describe_model, _describe_balancing, _describe_imputation, Citation.PROGRESSIVE_FOREST_PAPER
)
