"""Small problems, reference computations and assertions that several test files share."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from PIL import Image, ImageDraw

import metajax
from metajax.models import BatchNorm

WAYS = 3


class TinyNetwork(nn.Module):
    """A batch-normalised layer that is smooth, so that finite differences are accurate."""

    momentum: float = 0.0

    @nn.compact
    def __call__(self, x, mask=None, train=False):
        x = nn.Dense(8, use_bias=False)(x)
        return jnp.tanh(BatchNorm(self.momentum, name="norm")(x, mask, train))


def make_gaussian_classes(dtype=np.float32, class_count=24):
    """Returns classes with three informative dimensions and three of higher-variance noise."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(class_count, 1, 3)) + 0.1 * rng.normal(size=(class_count, 10, 3))
    inputs = np.concatenate([signal, 3 * rng.normal(size=(class_count, 10, 3))], -1)
    labels = np.repeat(np.arange(class_count), 10)
    return metajax.Classes.from_arrays(inputs.reshape(-1, 6).astype(dtype), labels)


def make_sampler(dtype=np.float32, **options):
    return metajax.episodes(
        make_gaussian_classes(dtype), **{"ways": WAYS, "shots": 2, "queries": 2, **options}
    )


def build_learners(lift_module):
    """Returns every learner by name, on `lift_module(TinyNetwork(...))`."""
    network, momentum_network = lift_module(TinyNetwork()), lift_module(TinyNetwork(0.9))
    options = {"inner_lr": 0.5, "inner_steps": 2, "head_init": jax.nn.initializers.normal(0.3)}
    build_pretrain = functools.partial(
        metajax.pretrain, momentum_network, WAYS, classes=24, inner_lr=0.3
    )
    return {
        "maml": metajax.maml(network, WAYS, **options),
        "fomaml": metajax.fomaml(network, WAYS, **options),
        "reptile": metajax.reptile(
            network, WAYS, inner_lr=optax.adam(0.05, b1=0.0, eps_root=1e-8), inner_batch=4
        ),
        "anil": metajax.anil(network, WAYS, **options),
        "metasgd": metajax.metasgd(network, WAYS, **options),
        "maml++": metajax.maml_plus_plus(momentum_network, WAYS, **options),
        "imaml": metajax.imaml(
            network, WAYS, inner_lr=0.3, inner_steps=6, strength=1.0, damping=1.0
        ),
        "protonet": metajax.protonet(momentum_network, WAYS, scale=1.0),
        "r2d2": metajax.r2d2(momentum_network, WAYS, ridge=0.1, scale=3.0),
        "metaoptnet": metajax.metaoptnet(momentum_network, WAYS, scale=3.0),
        "pretrain": build_pretrain(),
        "pretrain-linear": build_pretrain(head="linear"),
        "pretrain-cosine": build_pretrain(head="cosine"),
        "pretrain-centroid": build_pretrain(head="centroid"),
    }


LEARNERS = build_learners(metajax.lift)


def assert_trees_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_trees_equal(actual, expected):
    assert_trees_close(actual, expected, 0)


def has_different_leaves(a, b, tolerance=1e-4):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return any(not np.allclose(x, y, rtol=0, atol=tolerance) for x, y in pairs)


def cast_to_float64(tree):
    return jax.tree.map(
        lambda x: x.astype(float) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


def compute_finite_differences(fn, tree, step=1e-6):
    """Returns the full gradient of a scalar function, by central differences."""
    vector, unravel = ravel_pytree(tree)
    compute_value = jax.jit(lambda x: fn(unravel(x)))
    vector, deltas = np.asarray(vector), step * np.eye(vector.size)
    differences = [compute_value(vector + x) - compute_value(vector - x) for x in deltas]
    return unravel(np.array([difference / (2 * step) for difference in differences]))


_ANGLES = np.linspace(0, 2 * np.pi, 25)
STROKES = {
    "circle": [np.column_stack([1 + np.cos(_ANGLES), 1 + np.sin(_ANGLES)]) / 2],
    "cross": [np.array([[0, 0], [1, 1]]), np.array([[1, 0], [0, 1]])],
    "zigzag": [np.array([[0, 0.2], [0.25, 0.8], [0.5, 0.2], [0.75, 0.8], [1, 0.2]])],
}
SHAPES = tuple(STROKES)


def draw_shape(shape, size=180, corner=(25, 25), pen_width=5, jitter_seed=0):
    """Draws `shape` in black on white. A nonzero `jitter_seed` seeds a jitter of its points."""
    image, rng = Image.new("L", (256, 256), 255), np.random.default_rng(jitter_seed)
    for stroke in STROKES[shape]:
        points = size * (stroke + bool(jitter_seed) * rng.normal(0, 0.015, stroke.shape)) + corner
        ImageDraw.Draw(image).line(points.ravel().tolist(), 0, pen_width, "curve")
    return image
