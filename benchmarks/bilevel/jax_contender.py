"""The bilevel workloads as stock Flax models, through `metajax.adapt` with default options."""

import functools
import importlib
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict

from benchmarks.bilevel.workloads import HEAD_COUNT, INNER_LR, BilevelWorkload

type Params = dict[str, "Params | jax.Array"]
type Examples = tuple[jax.Array, jax.Array]


class _Model(nn.Module):
    workload: BilevelWorkload


class _Transformer(_Model):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        _, (_, length), class_count, width, depth, _ = self.workload
        x = nn.Embed(class_count, width)(tokens) + nn.Embed(length, width)(jnp.arange(length))
        mask = nn.make_causal_mask(tokens)
        for _ in range(depth):
            x += nn.MultiHeadDotProductAttention(HEAD_COUNT)(nn.LayerNorm()(x), mask=mask)
            hidden = nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))
            x += nn.Dense(width)(hidden)
        return nn.Dense(class_count)(nn.LayerNorm()(x))


class _Mlp(_Model):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.workload.depth):
            x = nn.relu(nn.Dense(self.workload.width)(x))
        return nn.Dense(self.workload.class_count)(x)


class _Lstm(_Model):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.workload.class_count, self.workload.width)(tokens)
        x = nn.RNN(nn.OptimizedLSTMCell(self.workload.width))(x)
        return nn.Dense(self.workload.class_count)(x)


class _UNet(_Model):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def apply_block(x: jax.Array, level: int) -> jax.Array:
            for _ in range(2):
                x = nn.silu(nn.Conv(self.workload.width * 2**level, (3, 3))(x))
            return x

        skips = []
        for level in range(self.workload.depth - 1):
            skips.append(apply_block(x, level))
            x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        x = apply_block(x, len(skips))
        for level, skip in reversed(list(enumerate(skips))):
            x = apply_block(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1), level)
        return nn.Dense(self.workload.class_count)(x)


_MODELS = {"transformer": _Transformer, "mlp": _Mlp, "lstm": _Lstm, "unet": _UNet}


def _draw_examples(workload: BilevelWorkload, seed: int) -> Examples:
    rng, shape = np.random.default_rng(seed), workload.input_shape
    if workload.model in ("transformer", "lstm"):
        inputs, targets = rng.integers(workload.class_count, size=(2, *shape))
    else:
        inputs, targets = (
            rng.normal(size=shape),
            rng.integers(workload.class_count, size=shape[:-1]),
        )
    return jnp.asarray(inputs), jnp.asarray(targets)


class Contender:
    """A compiled meta-gradient. `name` is `metajax`, or `metajax@SOURCE_DIRECTORY`."""

    repeat_count = 1

    def __init__(self, name: str, workload: BilevelWorkload, reference_path: Path) -> None:
        if source_directory := name.partition("@")[2]:
            sys.path.insert(0, source_directory)
        self.adapt = importlib.import_module("metajax").adapt
        self.workload, self.reference_path = workload, reference_path
        self.model = _MODELS[workload.model](workload)
        self.batches = _draw_examples(workload, 0), _draw_examples(workload, 1)
        self.shapes = jax.eval_shape(self._init_params)

    def _init_params(self) -> Params:
        return self.model.init(jax.random.key(0), self.batches[0][0])["params"]

    @functools.cached_property
    def params(self) -> Params:
        """Returns the initial weights, which a worker that only compiles never draws."""
        return jax.jit(self._init_params)()

    def _compute_loss(self, params: Params, examples: Examples) -> jax.Array:
        logits = self.model.apply({"params": params}, examples[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, examples[1]).mean()

    def _compute_outer_loss(self, params: Params, support: Examples, query: Examples) -> jax.Array:
        adapted_params = self.adapt(
            self._compute_loss, params, support, optimizer=INNER_LR, steps=self.workload.inner_steps
        )
        return self._compute_loss(adapted_params, query)

    @functools.cached_property
    def _program(self) -> jax.stages.Compiled:
        compute_gradient = jax.jit(jax.grad(self._compute_outer_loss))
        return compute_gradient.lower(self.shapes, *self.batches).compile()

    def _compute_gradient(self) -> Params:
        return self._program(self.params, *self.batches)

    def compile_step(self) -> None:
        """Traces and compiles the meta-gradient, without running it."""
        _ = self._program

    def run_workload(self) -> None:
        """Computes the meta-gradient, and blocks until it is ready."""
        jax.block_until_ready(self._compute_gradient())

    def measure_bytes(self) -> int:
        """Returns the size of the program's temporary and output buffers."""
        sizes = self._program.memory_analysis()
        assert sizes
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    def write_reference(self) -> None:
        """Writes the weights, the batches and the meta-gradient to `reference_path`."""
        arrays = {"params": self.params, "expected": self._compute_gradient()}
        for name, (inputs, targets) in zip(("support", "query"), self.batches, strict=True):
            arrays[name] = {"inputs": inputs, "targets": targets}
        np.savez(self.reference_path, **flatten_dict(arrays, sep="/"))

    def compute_relative_error(self) -> float:
        """Computes the relative L2 error of the meta-gradient against the reference."""
        reference = np.load(self.reference_path)
        actual = flatten_dict({"expected": self._compute_gradient()}, sep="/")
        errors = {path: actual[path] - reference[path] for path in actual}
        return float(optax.tree.norm(errors) / optax.tree.norm(actual))
