"""Multilayer perceptrons with ReLU hidden layers and one log-odds output: prediction, backpropagation, Deep SHAP, Adam.

The training functions accept a leading axis on every array, and then process one network for each index on it.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.jit import compile_kernel
from ehrlab.models.matrix_operations import multiply_reproducibly

_BETA_1, _BETA_2 = 0.9, 0.999  # Adam's decay rates of the first and second moments


class Layer(NamedTuple):
    weights: Floats  # shape (..., inputs, outputs)
    biases: Floats  # shape (..., 1, outputs)


def predict_log_odds(layers: Sequence[Layer], X_transposed: Floats) -> Floats:
    """Return one network's output for each column of ``X_transposed``, bit for bit the same in any batch."""
    signal = X_transposed
    for depth, (weights, biases) in enumerate(layers):
        signal = multiply_reproducibly(weights.T, np.maximum(signal, 0) if depth else signal) + biases.T
    return signal[0]


def compute_pre_activations(layers: Sequence[Layer], X: Floats) -> list[Floats]:
    """Run the forward pass, and return each layer's output before the ReLU. The last is the log-odds."""
    pre_activations: list[Floats] = []
    for weights, biases in layers:
        pre_activations.append((np.maximum(pre_activations[-1], 0) if pre_activations else X) @ weights + biases)
    return pre_activations


def backpropagate(
    layers: Sequence[Layer], gradients: Sequence[Layer], X: Floats, y: Floats | Bools, sample_weight: Floats
) -> Floats:
    """Write the gradient of the weighted sum of log losses into ``gradients``, and return each row's log-odds."""
    pre_activations = compute_pre_activations(layers, X)
    log_odds = pre_activations[-1][..., 0]
    error = (sample_weight * (expit(log_odds) - y))[..., None]
    for depth in reversed(range(len(layers))):
        inputs, weights = np.maximum(pre_activations[depth - 1], 0) if depth else X, layers[depth].weights
        np.matmul(inputs.mT, error, out=gradients[depth].weights)
        error.sum(axis=-2, keepdims=True, out=gradients[depth].biases)
        if depth:
            # For a single output, broadcasting gives the same product faster than matmul does.
            error = (error * weights.mT if weights.shape[-1] == 1 else error @ weights.mT) * (inputs > 0)
    return log_odds


def compute_deep_shap(layers: Sequence[Layer], X: Floats, background: Floats) -> Floats:
    """Return Deep SHAP values of one network's log-odds, averaged over the rows of ``background``.

    By the rescale rule, a unit's change in activation is attributed in proportion to the changes in its inputs.
    """
    hidden_layers = layers[:-1]
    pre_activations = compute_pre_activations(hidden_layers, X)

    def explain_against(reference: Floats) -> Floats:
        baselines = compute_pre_activations(hidden_layers, reference[None])
        multipliers = layers[-1].weights.T
        for layer, actual, baseline in reversed(list(zip(hidden_layers, pre_activations, baselines, strict=True))):
            change = np.maximum(actual, 0) - np.maximum(baseline, 0)
            slopes = compute_secant_slopes(change, actual - baseline, np.heaviside(baseline, 0))
            multipliers = (multipliers * slopes) @ layer.weights.T
        return np.multiply(multipliers, X - reference, out=multipliers)

    values = reduce(operator.iadd, map(explain_against, background.astype(np.float64)))
    return np.divide(values, len(background), out=values)


def compute_secant_slopes(output_change: Floats, input_change: Floats, derivative: Floats) -> Floats:
    """Return ``output_change / input_change``, or ``derivative`` where ``input_change`` is below 1e-9 in magnitude."""
    is_negligible = np.abs(input_change) < 1e-9
    return np.where(is_negligible, derivative, output_change / np.where(is_negligible, 1, input_change))


class AdamOptimizer:
    """Adam (Kingma and Ba, 2015) for several networks at once.

    Parameters
    ----------
    parameters
        float32, with shape (networks, parameters). It is updated in place.
    """

    def __init__(self, parameters: Floats) -> None:
        self._parameters = parameters
        self._first_moments, self._second_moments = np.zeros_like(parameters), np.zeros_like(parameters)
        self.step_count = 0

    def apply_gradients(self, gradients: Floats, learning_rates: Floats, batch_weights: Floats) -> None:
        """Take one step along ``gradients / batch_weights``. The last two arguments have a value for each network."""
        self.step_count += 1
        step_sizes = learning_rates * compute_bias_correction(self.step_count, _BETA_2)
        _apply_adam_steps(
            *(self._parameters, gradients, self._first_moments, self._second_moments),
            *(batch_weights, step_sizes.astype(np.float32)),
        )


def compute_bias_correction(step_number: int | Ints, beta_2: float) -> Floats:
    """Return the factor of Adam's learning rate at each ``step_number``, which counts from 1."""
    return np.sqrt(1 - beta_2**step_number) / (1 - _BETA_1**step_number)


@compile_kernel
def _apply_adam_steps(
    parameters: Floats, gradients: Floats, first_moments: Floats, second_moments: Floats, batch_weights: Floats,
    step_sizes: Floats,
) -> None:  # fmt: skip
    for network in range(len(parameters)):
        apply_adam_step(
            parameters[network], gradients[network], first_moments[network], second_moments[network],
            np.float32(1) / batch_weights[network], step_sizes[network], _BETA_2,
        )  # fmt: skip


@compile_kernel(reference_counting=False, c_wrapper=False, python_wrapper=False)
def apply_adam_step(
    parameters: Floats, gradients: Floats, first_moments: Floats, second_moments: Floats, scale: np.float32,
    step_size: np.float32, beta_2: float,
) -> None:  # fmt: skip
    """Update one network's ``parameters`` and moments along ``scale * gradients``."""
    decay_1, gain_1 = np.float32(_BETA_1), np.float32(1 - _BETA_1)
    decay_2, gain_2 = np.float32(beta_2), np.float32(1 - beta_2)
    for index in range(len(parameters)):
        gradient = gradients[index] * scale
        first = first_moments[index] = decay_1 * first_moments[index] + gain_1 * gradient
        second = second_moments[index] = decay_2 * second_moments[index] + gain_2 * gradient * gradient
        parameters[index] -= step_size * first / (np.sqrt(second) + np.float32(1e-8))
