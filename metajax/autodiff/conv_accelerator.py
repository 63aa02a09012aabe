"""An accelerator's lowering of a convolution and its transposes."""

import jax
import jax.numpy as jnp

from metajax.autodiff.conv_forms import (
    INPUT,
    OUTPUT,
    Geometry,
    convolve_with_lax,
    merge_groups,
    split_groups,
)


def compute_on_accelerator(
    first: jax.Array, second: jax.Array, *, result_role: int, geometry: Geometry
) -> jax.Array:
    """Computes the result of `compute_on_cpu` with `lax.conv` and its built-in transposes."""
    if first.ndim > len(geometry.shapes[result_role]):
        # Tasks become groups. `vmap` would do the same, but its rule may be this very primitive.
        task_count = len(first)
        shapes = tuple((*shape[:-1], task_count * shape[-1]) for shape in geometry.shapes)
        result = compute_on_accelerator(
            merge_groups(first),
            merge_groups(second),
            result_role=result_role,
            geometry=geometry._replace(shapes=shapes),
        )
        return split_groups(result, task_count)
    if result_role == OUTPUT:
        return convolve_with_lax(first, second, geometry)

    def convolve_operand(operand: jax.Array) -> jax.Array:
        inputs, kernel = (operand, first) if result_role == INPUT else (first, operand)
        return convolve_with_lax(inputs, kernel, geometry)

    zeros = jnp.zeros_like(first, shape=geometry.shapes[result_role])
    _, apply_transpose = jax.vjp(convolve_operand, zeros)
    return apply_transpose(second)[0]
