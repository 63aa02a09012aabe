"""Times one MAML meta-gradient on each kind of stock Flax convolution, with and without metajax.

python -m benchmarks.convolutions
"""

import functools
import statistics
import timeit
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from absl import app

import metajax
from metajax.types import Params, Shape

_TASK_COUNT, _WAYS, _CHANNEL_COUNT, _INNER_LR, _ROUND_COUNT = 4, 5, 32, 0.1, 5
_IMAGE_SHAPE = (14, 14, _CHANNEL_COUNT)
_make_conv = functools.partial(nn.Conv, _CHANNEL_COUNT)
_LAYERS: dict[str, tuple[Callable[[], nn.Module], Shape]] = {
    "3x3": (lambda: _make_conv((3, 3)), _IMAGE_SHAPE),
    "grouped (4)": (lambda: _make_conv((3, 3), feature_group_count=4), _IMAGE_SHAPE),
    "grouped (16)": (lambda: _make_conv((3, 3), feature_group_count=16), _IMAGE_SHAPE),
    "depthwise": (lambda: _make_conv((3, 3), feature_group_count=_CHANNEL_COUNT), _IMAGE_SHAPE),
    "transposed": (
        lambda: nn.ConvTranspose(_CHANNEL_COUNT, (4, 4), (2, 2)),
        (4, 4, _CHANNEL_COUNT),
    ),
    "1-D": (lambda: _make_conv((5,)), (196, _CHANNEL_COUNT)),
}

type LossFn = Callable[[Params, jax.Array], jax.Array]


class _Network(nn.Module):
    make_layer: Callable[[], nn.Module]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(self.make_layer()(x))
        return nn.Dense(_WAYS)(x.mean(range(1, x.ndim - 1)))


def _adapt_with_jax(loss_fn: LossFn, params: Params, inputs: jax.Array) -> Params:
    return optax.tree.add_scale(params, -_INNER_LR, jax.grad(loss_fn)(params, inputs))


def _compile_gradient(layer_name: str, adapt: Callable[..., Params]) -> Callable[[], Params]:
    make_layer, shape = _LAYERS[layer_name]
    model, key = _Network(make_layer), jax.random.key(0)
    inputs = jax.random.normal(key, (2, _TASK_COUNT, _WAYS, *shape))

    def compute_loss(params: Params, x: jax.Array) -> jax.Array:
        return -jnp.diagonal(jax.nn.log_softmax(jnp.asarray(model.apply(params, x)))).mean()

    def compute_meta_loss(params: Params, inputs: jax.Array) -> jax.Array:
        return jax.vmap(lambda x, y: compute_loss(adapt(compute_loss, params, x), y))(
            *inputs
        ).mean()

    arguments = jax.jit(model.init)(key, inputs[0, 0]), inputs
    program = jax.jit(jax.grad(compute_meta_loss)).lower(*arguments).compile()
    return lambda: jax.block_until_ready(program(*arguments))


def main(argv: list[str]) -> None:
    """Prints the time of each kind of layer."""
    # These are compiled first, because `adapt` replaces the `vmap` rule of stock convolutions.
    plain_runs = {name: _compile_gradient(name, _adapt_with_jax) for name in _LAYERS}
    adapt = functools.partial(metajax.adapt, optimizer=_INNER_LR)
    print(f"{'layer':14}{'JAX, ms':>10}{'adapt, ms':>11}{'ratio':>8}{'error':>9}")
    for name, run_plain in plain_runs.items():
        runs = run_plain, _compile_gradient(name, adapt)
        expected, actual = (run() for run in runs)
        error = optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected)
        rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(_ROUND_COUNT)]
        plain_ms, ms = (1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
        print(f"{name:14}{plain_ms:10.1f}{ms:11.1f}{plain_ms / ms:8.1f}{error:9.0e}", flush=True)


if __name__ == "__main__":
    app.run(main)
