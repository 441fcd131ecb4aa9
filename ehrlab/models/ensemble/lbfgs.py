"""L-BFGS for a smooth convex objective. On a small sample, scipy's overhead costs five times the objective itself."""

from collections.abc import Callable

import numpy as np

from ehrlab.core.arrays import Floats
from ehrlab.core.jit import compile_kernel

_HISTORY_LENGTH, _MAX_ITERATIONS, _MAX_BACKTRACKS = 10, 100, 30
_SUFFICIENT_DECREASE = 1e-3  # of the decrease that the slope predicts


def minimize_convex(objective: Callable[[Floats], tuple[float, Floats]], start: Floats, *, tolerance: float) -> Floats:
    """Minimize ``objective``, which returns its value and gradient. Stop at a relative decrease below ``tolerance``."""
    point, (value, gradient) = start, objective(start)
    steps, gradient_changes = np.zeros((2, _HISTORY_LENGTH, len(start)))
    for iteration in range(_MAX_ITERATIONS):
        step = _compute_step(gradient, steps, gradient_changes, iteration)
        for _ in range(_MAX_BACKTRACKS):
            slope, (new_value, new_gradient) = float(step @ gradient), objective(new_point := point + step)
            if new_value <= value + _SUFFICIENT_DECREASE * slope:
                break
            step *= max(0.1, -slope / (2 * (new_value - value - slope)))  # the minimum of the fitted parabola
        else:
            break
        if value - new_value <= tolerance * max(abs(value), 1):
            return new_point
        slot = iteration % _HISTORY_LENGTH
        steps[slot], gradient_changes[slot] = step, new_gradient - gradient
        point, value, gradient = new_point, new_value, new_gradient
    return point


@compile_kernel(fastmath={"reassoc", "contract"})
def _compute_step(gradient: Floats, steps: Floats, gradient_changes: Floats, iteration: int) -> Floats:
    """Apply the two-loop recursion to the ring buffers of earlier iterations. The first step has length 1."""
    step, factors, curvatures = np.zeros(len(gradient)), np.zeros(len(steps)), np.zeros(len(steps))
    _add_multiple(step, -1.0, gradient)
    scale, count = 1 / max(np.sqrt(_compute_dot(gradient, gradient)), 1e-12), min(iteration, len(steps))
    for age in range(count):
        slot = (iteration - 1 - age) % len(steps)
        curvatures[slot] = max(_compute_dot(steps[slot], gradient_changes[slot]), 1e-30)
        factors[slot] = _compute_dot(steps[slot], step) / curvatures[slot]
        _add_multiple(step, -factors[slot], gradient_changes[slot])
        if age == 0:
            scale = curvatures[slot] / max(_compute_dot(gradient_changes[slot], gradient_changes[slot]), 1e-30)
    for index in range(len(step)):
        step[index] *= scale
    for age in range(count - 1, -1, -1):
        slot = (iteration - 1 - age) % len(steps)
        _add_multiple(step, factors[slot] - _compute_dot(gradient_changes[slot], step) / curvatures[slot], steps[slot])
    return step


@compile_kernel(fastmath={"reassoc", "contract"}, c_wrapper=False, python_wrapper=False)
def _compute_dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@compile_kernel(c_wrapper=False, python_wrapper=False)
def _add_multiple(total: Floats, factor: float, values: Floats) -> None:
    for index in range(len(total)):
        total[index] += factor * values[index]
