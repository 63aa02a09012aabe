"""Times implicit gradients beside TorchOpt's, and prints a Markdown table.

pip install torch==2.16.0 torchopt
python -m benchmarks.implicit

Every contender starts from the same solved weights. It computes the gradient of a validation loss
in the penalty and in a weight for each row, by conjugate gradients with the same tolerance.
"""

import functools
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torchopt
from torch.nn import functional

import metajax
from benchmarks.serving import measure_seconds
from metajax.types import PyTree

_PENALTY = 0.01
_SOLVER_TOLERANCE = 1e-6
_MAX_ITERATIONS = 1000
_MAX_RELATIVE_DIFFERENCE = 1e-3

type Contender = Callable[[], np.ndarray]
"""Returns the gradient in the penalty, followed by that in the row weights."""


class Problem(NamedTuple):
    """Softmax regression: the training data, the validation data and the inner solution."""

    inputs: PyTree
    labels: PyTree
    validation_inputs: PyTree
    validation_labels: PyTree
    solution: PyTree


def _compute_inner_loss(
    kernel: jax.Array, problem: Problem, penalty: jax.Array | float, row_weights: jax.Array | float
) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(
        problem.inputs @ kernel, problem.labels
    )
    return (row_weights * losses).mean() + penalty * (kernel**2).sum()


def make_problem(row_count: int, feature_count: int, class_count: int) -> Problem:
    """Samples overlapping classes, and solves the inner problem."""
    rng = np.random.default_rng(0)
    centres = 3 * rng.normal(size=(class_count, feature_count)) / feature_count**0.5
    data = []
    for count in (row_count, row_count // 5):
        labels = rng.integers(class_count, size=count, dtype=np.int32)
        inputs = centres[labels] + rng.normal(size=(count, feature_count))
        data += [inputs.astype(np.float32), labels]
    problem = Problem._make([*data, np.zeros((feature_count, class_count), np.float32)])
    compute_loss = functools.partial(_compute_inner_loss, penalty=_PENALTY, row_weights=1.0)
    solution = metajax.adapt(compute_loss, problem.solution, problem, optimizer=1.0, steps=200)
    return problem._replace(solution=np.array(solution))


def make_metajax_contender(problem: Problem, options: metajax.ImplicitOptions) -> Contender:
    """Returns the compiled gradient through `adapt`."""

    def compute_objective(penalty: jax.Array, row_weights: jax.Array, data: Problem) -> jax.Array:
        compute_loss = functools.partial(
            _compute_inner_loss, penalty=penalty, row_weights=row_weights
        )
        kernel = metajax.adapt(compute_loss, data.solution, data, steps=0, implicit=options)
        logits = data.validation_inputs @ kernel
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, data.validation_labels
        ).mean()

    arguments = jax.device_put((jnp.float32(_PENALTY), jnp.ones(len(problem.labels)), problem))
    compute_gradient = jax.jit(jax.grad(compute_objective, (0, 1)))
    return lambda: np.hstack([np.asarray(x) for x in compute_gradient(*arguments)])


def make_torchopt_contender(problem: Problem) -> Contender:
    """Returns the gradient through TorchOpt's `custom_root`."""
    data = Problem(*map(torch.from_numpy, problem))
    labels, validation_labels = data.labels.long(), data.validation_labels.long()

    def compute_loss(kernel: PyTree, penalty: PyTree, row_weights: PyTree) -> PyTree:
        losses = functional.cross_entropy(data.inputs @ kernel, labels, reduction="none")
        return (row_weights * losses).mean() + penalty * (kernel**2).sum()

    solve = torchopt.linear_solve.solve_cg(rtol=_SOLVER_TOLERANCE, maxiter=_MAX_ITERATIONS)

    @torchopt.diff.implicit.custom_root(torch.func.grad(compute_loss), argnums=(1, 2), solve=solve)
    def get_solution(start: PyTree, penalty: PyTree, row_weights: PyTree) -> PyTree:
        return start.clone()

    variables = torch.tensor(_PENALTY).requires_grad_(), torch.ones(len(labels)).requires_grad_()

    def compute_gradient() -> np.ndarray:
        logits = data.validation_inputs @ get_solution(data.solution, *variables)
        loss = functional.cross_entropy(logits, validation_labels)
        return np.hstack([x.numpy() for x in torch.autograd.grad(loss, variables)])

    return compute_gradient


def run_workload(row_count: int, feature_count: int, class_count: int) -> None:
    """Prints a table row for each contender."""
    problem = make_problem(row_count, feature_count, class_count)
    make_options = functools.partial(
        metajax.ImplicitOptions, solver_tolerance=_SOLVER_TOLERANCE, max_iterations=_MAX_ITERATIONS
    )
    contenders = {
        "TorchOpt (no checks)": make_torchopt_contender(problem),
        "metajax, no checks": make_metajax_contender(problem, make_options(on_failure="ignore")),
        "metajax, default checks": make_metajax_contender(problem, make_options()),
    }
    gradients, first_call_seconds = [], []
    for contender in contenders.values():
        start_time = time.perf_counter()
        gradients.append(contender())
        first_call_seconds.append(time.perf_counter() - start_time)
    seconds = measure_seconds(*contenders.values())
    for index, name in enumerate(contenders):
        # The penalty's gradient is far larger than the rows', so they are compared separately.
        difference = np.max(
            [
                np.linalg.norm((gradients[index] - gradients[0])[part])
                / np.linalg.norm(gradients[0][part])
                for part in (slice(1), slice(1, None))
            ]
        )
        if not difference <= _MAX_RELATIVE_DIFFERENCE:
            raise RuntimeError(
                f"Expected {name} to match TorchOpt's gradient to {_MAX_RELATIVE_DIFFERENCE}; "
                f"got a relative difference of {difference:.3g}."
            )
        print(
            f"| {row_count:,}, {feature_count}, {class_count} | {name} "
            f"| {1000 * seconds[index]:,.2f} | {seconds[0] / seconds[index]:.2f} "
            f"| {first_call_seconds[index]:.2f} | {difference:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=FutureWarning, module="torchopt")
    print(
        "| Rows, features, classes | Contender | Gradient (ms) | Times TorchOpt's speed "
        "| First call, with compilation (s) | Relative difference |\n|---|---|---|---|---|---|"
    )
    run_workload(200, 20, 3)
    run_workload(10_000, 384, 77)
