"""The SVM's optimality conditions, in the dimension of the examples or in that of the features.

A solver returns the Newton step for `(examples, ways)` `alpha` and `(features, ways)` `kernel`:

    features @ kernel_step + (ridges + barrier) * step + multiplier = rhs
    kernel_step - features.T @ step = kernel_residual

Each row of `step` sums to zero, and `step` is zero for the classes where `is_present` is false.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metajax.linalg import inverse, matmul

type Solver = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""`(rhs, kernel_residual) -> (step, kernel_step)`."""

# With few support vectors, the Hessian's condition number approaches `1 / eps`. Float32 derivatives
# then need one solve and three steps of iterative refinement to match those of `ExampleSystem`.
_SOLVE_COUNT = 4


class ExampleSystem(NamedTuple):
    """Eliminates the kernel. The cost is cubic in the examples, and linear in ways."""

    features: jax.Array
    gram: jax.Array

    def evaluate_conditions(
        self, alpha: jax.Array, kernel: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `gram @ alpha`, and a scalar zero as the kernel's residual."""
        return matmul(self.gram, alpha), jnp.zeros((), alpha.dtype)

    def compute_kernel(self, alpha: jax.Array, kernel: jax.Array) -> jax.Array:
        """Returns the kernel of a solution."""
        return matmul(self.features.T, alpha)

    def make_solver(self, barrier: jax.Array, is_present: jax.Array) -> Solver:
        """Inverts one block for each class, since only the row sums couple the classes."""
        class_inverses = jax.vmap(lambda column: inverse(self.gram + jnp.diag(column)))(barrier.T)
        class_inverses = jnp.where(is_present[:, None, None], class_inverses, 0)
        schur_inverse = inverse(class_inverses.sum(0))

        def solve_class_blocks(rhs: jax.Array) -> jax.Array:
            return jnp.einsum("kij,jk->ik", class_inverses, rhs, precision="highest")

        def solve_system(rhs: jax.Array, zero: jax.Array) -> tuple[jax.Array, jax.Array]:
            multiplier = matmul(schur_inverse, solve_class_blocks(rhs).sum(1))
            return solve_class_blocks(rhs - multiplier[:, None]), zero

        return solve_system


class FeatureSystem(NamedTuple):
    """Eliminates `alpha`. The cost is cubic in the kernel's size, and linear in the examples.

    The kernel is a variable of its own, because `features.T @ step` would amplify the rounding
    error of `step` by the condition number.
    """

    features: jax.Array
    ridges: jax.Array

    def evaluate_conditions(
        self, alpha: jax.Array, kernel: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns what equals `gram @ alpha` at a solution, and the kernel's residual."""
        product = matmul(self.features, kernel) + self.ridges[:, None] * alpha
        return product, matmul(self.features.T, alpha) - kernel

    def compute_kernel(self, alpha: jax.Array, kernel: jax.Array) -> jax.Array:
        """Returns the kernel of a solution."""
        return kernel

    def make_solver(self, barrier: jax.Array, is_present: jax.Array) -> Solver:
        """Inverts the Schur complement of the examples' blocks, which have a closed form."""
        features, ways = self.features, len(is_present)
        weights = jnp.where(is_present[None], 1 / (self.ridges[:, None] + barrier), 0)
        fractions = weights / weights.sum(1, keepdims=True)

        def solve_example_blocks(rhs: jax.Array) -> jax.Array:
            return weights * (rhs - (fractions * rhs).sum(1, keepdims=True))

        def weigh_features(weights: jax.Array) -> jax.Array:
            return (weights[:, :, None] * features[:, None]).reshape(len(features), -1)

        # Each block row sums to zero. Deriving its diagonal block from the others avoids a
        # cancellation where one class has nearly all of an example's weight.
        size, identity = ways * features.shape[1], jnp.eye(ways, dtype=features.dtype)
        blocks = matmul(weigh_features(weights).T, weigh_features(fractions))
        is_diagonal = identity[:, None, :, None]
        blocks = blocks.reshape(ways, -1, ways, features.shape[1]) * (1 - is_diagonal)
        hessian = (is_diagonal * blocks.sum(2, keepdims=True) - blocks).reshape(size, size)
        inverse_hessian = inverse(hessian + jnp.eye(size, dtype=features.dtype))

        def solve_system(rhs: jax.Array, kernel_residual: jax.Array) -> tuple[jax.Array, jax.Array]:
            def refine_steps(_: int, steps: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
                step, kernel_step = steps
                residual = matmul(features.T, step) + kernel_residual - kernel_step
                change = matmul(inverse_hessian, residual.T.ravel()).reshape(ways, -1).T
                step -= solve_example_blocks(matmul(features, change))
                # The row sums are rounding error, which no later iteration would remove.
                return step - fractions * step.sum(1, keepdims=True), kernel_step + change

            initial_steps = solve_example_blocks(rhs), jnp.zeros_like(kernel_residual)
            return jax.lax.fori_loop(0, _SOLVE_COUNT, refine_steps, initial_steps)

        return solve_system


def build_system(
    features: jax.Array, ridges: jax.Array, ways: int
) -> ExampleSystem | FeatureSystem:
    """Returns the system that needs fewer multiplications."""
    example_count, kernel_size = len(features), ways * features.shape[1]
    if kernel_size**2 * (example_count + kernel_size) < ways * example_count**3:
        return FeatureSystem(features, ridges)
    return ExampleSystem(features, matmul(features, features.T) + jnp.diag(ridges))
