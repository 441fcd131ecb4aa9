"""A perceptron with one hidden layer, regularized by input dropout and an exponential moving average of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.schema import FINITE, FiniteArray
from ehrlab.models.ensemble.losses import LogLoss
from ehrlab.models.ensemble.vectors import (
    add_vectors,
    fill_vector,
    load_vector,
    multiply_vectors,
    select_where_less,
    store_vector,
    sum_lanes,
)
from ehrlab.models.forest.intrinsics import entry_kernel, internal_kernel
from ehrlab.models.mlp import (
    Layer,
    apply_adam_step,
    compute_bias_correction,
    compute_deep_shap,
    compute_pre_activations,
    predict_log_odds,
)
from ehrlab.storage import register_serializable

EPOCH_CHECKPOINTS = (2, 4, 6, 8, 11, 15, 20, 30)
_BATCHES_PER_EPOCH, _HIDDEN_UNITS = 25, 64
# fewer features are less redundant, so their dropout rate is proportionally lower
_DROPOUT_RATE, _FULL_DROPOUT_FEATURES = 0.5, 200
_LEARNING_RATE, _WEIGHT_DECAY, _AVERAGING_RATE, _BETA_2 = 1e-3, 10.0, 0.02, 0.99
_PRODUCT_BLOCK_SIZE = 64  # rows of a product's right factor that stay in the L1 cache


@register_serializable(
    "blend-member.dropout-network",
    input_weights=FiniteArray("units", "features"),
    biases=FiniteArray("units"),
    output_weights=FiniteArray("units"),
    intercept=FINITE,
)
@dataclass(frozen=True, eq=False)
class DropoutMLP:
    input_weights: Floats  # shape (units, features)
    biases: Floats
    output_weights: Floats
    intercept: float

    def predict_raw(self, X: Floats) -> Floats:
        return predict_log_odds(self.get_layers(), X.T)

    def compute_attributions(self, X: Floats, background: Floats) -> Floats:
        return compute_deep_shap(self.get_layers(), X, background)

    def get_layers(self) -> list[Layer]:
        return [
            Layer(self.input_weights.T, self.biases[None]),
            Layer(self.output_weights[:, None], np.array([[self.intercept]])),
        ]


class _TrainingState(NamedTuple):
    """Flat float32 arrays. Parameters are rows of ``_HIDDEN_UNITS``: one for each feature, then the biases, then the
    output weights. The intercept is last.
    """

    parameters: Floats
    average: Floats
    gradients: Floats
    first_moments: Floats
    second_moments: Floats
    inputs: Floats  # of one batch after dropout, with a final 1 in each row
    hidden: Floats  # of one batch: the pre-activations, and then their gradients
    errors: Floats  # of one batch: the gradients of the log-odds


def iter_network_path(X: Floats, loss: LogLoss, seed: int) -> Iterator[DropoutMLP]:
    """Yield the averaged network after each of ``EPOCH_CHECKPOINTS``. Only the first layer has weight decay."""
    random, labeled_rows, feature_count = np.random.default_rng(seed), np.flatnonzero(loss.weights), X.shape[1]
    X = np.require(X, np.float32, ["C", "W"])
    sample_weight = (loss.weights * _BATCHES_PER_EPOCH / loss.weights.sum()).astype(np.float32)
    input_weights = random.normal(0, 0.3 / feature_count**0.5, (_HIDDEN_UNITS, feature_count)).T.ravel()
    parameters = np.concatenate(
        [input_weights, np.zeros(_HIDDEN_UNITS), random.normal(0, 0.05, _HIDDEN_UNITS), [loss.initial_prediction]]
    ).astype(np.float32)
    batch_sizes = (len(labeled_rows) + np.arange(_BATCHES_PER_EPOCH)[::-1]) // _BATCHES_PER_EPOCH
    sizes = [*[len(parameters)] * 3, *(batch_sizes[0] * width for width in (feature_count + 1, _HIDDEN_UNITS, 1))]
    state = _TrainingState(parameters, parameters.copy(), *(np.zeros(size, np.float32) for size in sizes))
    dropout_threshold = int(256 * _DROPOUT_RATE * min(1, feature_count / _FULL_DROPOUT_FEATURES))
    word_count = ((batch_sizes * feature_count + 3) // 4).sum()  # each batch starts at a whole word
    step_numbers = np.arange(EPOCH_CHECKPOINTS[-1] * _BATCHES_PER_EPOCH).reshape(-1, _BATCHES_PER_EPOCH) + 1
    step_sizes = (_LEARNING_RATE * compute_bias_correction(step_numbers, _BETA_2)).astype(np.float32)
    for epoch, epoch_step_sizes in enumerate(step_sizes, 1):
        rows, random_bytes = random.permutation(labeled_rows), random.integers(2**32, size=word_count, dtype=np.uint32)
        _train_epoch(
            *(X, loss.case, sample_weight, rows, batch_sizes),
            *(random_bytes.view(np.uint8), dropout_threshold, epoch_step_sizes, state),
        )
        if epoch in EPOCH_CHECKPOINTS:
            weights = state.average[:-1].astype(np.float64).reshape(-1, _HIDDEN_UNITS)
            yield DropoutMLP(weights[:-2].T.copy(), weights[-2].copy(), weights[-1].copy(), float(state.average[-1]))


def iter_network_outputs(X: Floats, loss: LogLoss, seed: int, X_test: Floats) -> Iterator[Floats]:
    """Yield the raw predictions of ``iter_network_path`` for ``X_test`` in single precision, which is faster."""
    for network in iter_network_path(X, loss, seed):
        layers = [Layer._make(array.astype(np.float32) for array in layer) for layer in network.get_layers()]
        yield compute_pre_activations(layers, X_test)[-1][:, 0].astype(np.float64)


@entry_kernel
def _train_epoch(
    X: Floats, case: Bools, sample_weight: Floats, rows: Ints, batch_sizes: Ints, random_bytes: Ints,
    dropout_threshold: int, step_sizes: Floats, state: _TrainingState,
) -> None:  # fmt: skip
    """Take an Adam step on each batch of ``rows``. An input is dropped if its byte is below ``dropout_threshold``."""
    parameters, average, gradients, first_moments, second_moments, inputs, hidden, errors = state
    feature_count, scale = X.shape[1], np.float32(256 / (256 - dropout_threshold))
    width, row_offset, byte_offset = feature_count + 1, 0, 0
    unit_stride = np.int64(1)  # a literal would compile its own copy of the callee
    for batch in range(len(batch_sizes)):
        size = batch_sizes[batch]
        for position in range(size):
            source, target = X[rows[row_offset + position]], inputs[position * width :]
            draws = random_bytes[byte_offset + position * feature_count :]
            for feature in range(feature_count):
                target[feature] = source[feature] * (scale if draws[feature] >= dropout_threshold else np.float32(0))
            target[feature_count] = 1
        _compute_product(inputs, width, unit_stride, parameters, hidden, size, width)

        zeros = output_gradients = fill_vector(0, _HIDDEN_UNITS)
        output_weights = load_vector(parameters, width * _HIDDEN_UNITS, _HIDDEN_UNITS)
        for position in range(size):
            signal = load_vector(hidden, position * _HIDDEN_UNITS, _HIDDEN_UNITS)
            errors[position] = sum_lanes(multiply_vectors(select_where_less(zeros, signal, signal), output_weights))
        gradients[-1] = 0
        for position in range(size):
            row, probability = rows[row_offset + position], 1 / (1 + np.exp(-errors[position] - parameters[-1]))
            errors[position] = sample_weight[row] * (probability - case[row])
            gradients[-1] += errors[position]
        for position in range(size):
            signal = load_vector(hidden, position * _HIDDEN_UNITS, _HIDDEN_UNITS)
            error = select_where_less(zeros, signal, fill_vector(errors[position], _HIDDEN_UNITS))
            output_gradients = add_vectors(output_gradients, multiply_vectors(error, signal))
            store_vector(hidden, position * _HIDDEN_UNITS, multiply_vectors(error, output_weights))
        store_vector(gradients, width * _HIDDEN_UNITS, output_gradients)
        _compute_product(inputs, unit_stride, width, hidden, gradients, width, size)

        for index in range(feature_count * _HIDDEN_UNITS):
            parameters[index] *= np.float32(1 - _LEARNING_RATE * _WEIGHT_DECAY)
        apply_adam_step(parameters, gradients, first_moments, second_moments, np.float32(1), step_sizes[batch], _BETA_2)
        for index in range(len(parameters)):
            average[index] += np.float32(_AVERAGING_RATE) * (parameters[index] - average[index])
        row_offset, byte_offset = row_offset + size, byte_offset + (size * feature_count + 3) // 4 * 4


@internal_kernel
def _compute_product(
    left: Floats, row_stride: int, column_stride: int, right: Floats, product: Floats, row_count: int, inner_count: int
) -> None:
    """Set ``product`` to ``left @ right``. All are flat, and the last two have ``_HIDDEN_UNITS`` columns."""
    for index in range(row_count * _HIDDEN_UNITS):
        product[index] = 0
    for start in range(0, inner_count, _PRODUCT_BLOCK_SIZE):
        for row in range(row_count):
            total = load_vector(product, row * _HIDDEN_UNITS, _HIDDEN_UNITS)
            for inner in range(start, min(start + _PRODUCT_BLOCK_SIZE, inner_count)):
                factor = fill_vector(left[np.uint64(row * row_stride + inner * column_stride)], _HIDDEN_UNITS)
                term = multiply_vectors(factor, load_vector(right, inner * _HIDDEN_UNITS, _HIDDEN_UNITS))
                total = add_vectors(total, term)
            store_vector(product, row * _HIDDEN_UNITS, total)
