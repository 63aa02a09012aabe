"""Stock layers of linen, NNX and Equinox through the learners, in float32 and bfloat16.

Each model is an input projection, one stock layer and a mean over tokens. The reference calls the
framework's own evaluation mode without `lift`, on an unpadded task, with explicit batch statistics.
"""

import functools
import itertools
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metajax
from tests.support import assert_trees_close, assert_trees_equal, has_different_leaves

pytestmark = pytest.mark.usefixtures("allow_rank_promotion")

KEY = jax.random.key(0)
WAYS, TOKEN_COUNT, WIDTH, VOCABULARY_SIZE = 2, 3, 4, 7
INNER_LR, INNER_STEPS = 0.3, 2
NORMALIZATION_LAYERS = ("batch_norm", "layer_norm", "group_norm", "frozen")
NOISY_LAYERS = ("dropout", "attention")
LAYERS = (*NORMALIZATION_LAYERS, *NOISY_LAYERS, "embedding", "lstm")


class LinenModel(nn.Module):
    layer_name: str
    dtype: Any

    def setup(self):
        dtypes = {"dtype": self.dtype, "param_dtype": self.dtype}
        if self.layer_name == "embedding":
            self.projection = nn.Embed(VOCABULARY_SIZE, WIDTH, **dtypes)
        else:
            self.projection = nn.Dense(WIDTH, **dtypes)
        self.layer = {
            "batch_norm": lambda: nn.BatchNorm(**dtypes),
            "layer_norm": lambda: nn.LayerNorm(**dtypes),
            "group_norm": lambda: nn.GroupNorm(2, **dtypes),
            "frozen": lambda: nn.BatchNorm(use_running_average=True, **dtypes),
            "dropout": lambda: nn.Dropout(0.5),
            "attention": lambda: nn.MultiHeadAttention(2, dropout_rate=0.5, **dtypes),
            "embedding": lambda: jnp.sin,
            "lstm": lambda: nn.RNN(
                nn.LSTMCell(
                    WIDTH,
                    kernel_init=initialize_matrix,
                    recurrent_kernel_init=initialize_matrix,
                    **dtypes,
                )
            ),
        }[self.layer_name]()

    def project_inputs(self, x):
        return self.projection(x)

    def pool_tokens(self, x, train):
        takes_flag = self.layer_name in ("batch_norm", *NOISY_LAYERS)
        flag = "use_running_average" if self.layer_name == "batch_norm" else "deterministic"
        return jnp.tanh(self.layer(x, **{flag: not train} if takes_flag else {})).mean(1)

    def __call__(self, x, train):
        return self.pool_tokens(self.project_inputs(x), train)


def initialize_matrix(key, shape, dtype):
    """Replaces the LSTM's orthogonal initializer, whose QR decomposition has no bfloat16 kernel."""
    return 0.5 * jax.random.normal(key, shape, dtype)


def build_linen(layer_name, dtype, inputs):
    model = LinenModel(layer_name, dtype)
    variables = jax.jit(functools.partial(model.init, train=False))(KEY, inputs)

    def call_method(method, params, *args):
        return model.apply({**variables, "params": params}, *args, method=method)

    project_inputs = functools.partial(call_method, "project_inputs")
    return (
        metajax.lift(model),
        project_inputs,
        lambda params, x: call_method("pool_tokens", params, x, False),
    )


class NnxModel(nnx.Module):
    def __init__(self, layer_name, dtype):
        options = {"dtype": dtype, "param_dtype": dtype, "rngs": nnx.Rngs(0)}
        if layer_name == "embedding":
            self.projection = nnx.Embed(VOCABULARY_SIZE, WIDTH, **options)
        else:
            self.projection = nnx.Linear(WIDTH, WIDTH, **options)
        self.layer = {
            "batch_norm": lambda: nnx.BatchNorm(WIDTH, **options),
            "layer_norm": lambda: nnx.LayerNorm(WIDTH, **options),
            "group_norm": lambda: nnx.GroupNorm(WIDTH, 2, **options),
            "frozen": lambda: nnx.BatchNorm(WIDTH, use_running_average=True, **options),
            "dropout": lambda: nnx.Dropout(0.5, rngs=options["rngs"]),
            "attention": lambda: nnx.MultiHeadAttention(
                2, WIDTH, dropout_rate=0.5, decode=False, **options
            ),
            "embedding": lambda: jnp.sin,
            "lstm": lambda: nnx.RNN(
                nnx.LSTMCell(WIDTH, WIDTH, recurrent_kernel_init=initialize_matrix, **options)
            ),
        }[layer_name]()

    def pool_tokens(self, x):
        return jnp.tanh(self.layer(x)).mean(1)

    def __call__(self, x):
        return self.pool_tokens(self.projection(x))


def build_nnx(layer_name, dtype, inputs):
    reference = NnxModel(layer_name, dtype)
    reference.eval()
    graph, _, other_variables = nnx.split(reference, nnx.Param, ...)
    merge_params = lambda params: nnx.merge(graph, params, other_variables, copy=True)
    network = metajax.lift(NnxModel(layer_name, dtype))
    return (
        network,
        lambda params, x: merge_params(params).projection(x),
        lambda params, x: merge_params(params).pool_tokens(x),
    )


class EquinoxModel(eqx.Module):
    layer_name: str = eqx.field(static=True)
    projection: eqx.Module
    layer: eqx.Module

    def __init__(self, layer_name, dtype):
        self.layer_name, options = layer_name, {"dtype": dtype, "key": KEY}
        if layer_name == "embedding":
            self.projection = eqx.nn.Embedding(VOCABULARY_SIZE, WIDTH, **options)
        else:
            self.projection = eqx.nn.Linear(WIDTH, WIDTH, **options)
        batch_norm = functools.partial(eqx.nn.BatchNorm, WIDTH, "batch", mode="batch", dtype=dtype)
        self.layer = {
            "batch_norm": batch_norm,
            "layer_norm": lambda: eqx.nn.LayerNorm(WIDTH, dtype=dtype),
            "group_norm": lambda: eqx.nn.GroupNorm(2, WIDTH, dtype=dtype),
            "frozen": lambda: batch_norm(inference=True),
            "dropout": lambda: eqx.nn.Dropout(0.5),
            "attention": lambda: eqx.nn.MultiheadAttention(2, WIDTH, dropout_p=0.5, **options),
            "embedding": lambda: eqx.nn.Lambda(jnp.sin),
            "lstm": lambda: eqx.nn.LSTMCell(WIDTH, WIDTH, **options),
        }[layer_name]()

    def project_inputs(self, x):
        return jax.vmap(self.projection)(x)

    def pool_tokens(self, x, state, key=None):
        if self.layer_name in ("batch_norm", "frozen"):
            x, state = self.layer(x.T, state)
            x = x.T
        elif self.layer_name == "layer_norm":
            x = jax.vmap(self.layer)(x)
        elif self.layer_name == "group_norm":
            x = self.layer(x.T).T
        elif self.layer_name == "attention":
            x = self.layer(x, x, x, key=key)
        elif self.layer_name == "lstm":
            run_lstm_step = lambda carry, token: (
                new_carry := self.layer(token, carry),
                new_carry[0],
            )
            x = jax.lax.scan(run_lstm_step, (jnp.zeros_like(x[0]),) * 2, x)[1]
        else:
            x = self.layer(x, key=key)
        return jnp.tanh(x).mean(0), state

    def __call__(self, x, state, *, key):
        return self.pool_tokens(self.project_inputs(x), state, jax.random.split(key)[0])


def build_equinox(layer_name, dtype, inputs):
    model, state = eqx.nn.make_with_state(EquinoxModel)(layer_name, dtype)
    merge_params = lambda params: eqx.nn.inference_mode(eqx.combine(params, model))
    return (
        metajax.lift(model, state),
        lambda params, x: jax.vmap(merge_params(params).project_inputs)(x),
        lambda params, x: jax.vmap(lambda row: merge_params(params).pool_tokens(row, state)[0])(x),
    )


FRAMEWORKS = {"linen": build_linen, "nnx": build_nnx, "equinox": build_equinox}


def make_reference_network(layer_name, dtype, initial_params, project_inputs, pool_tokens):
    """Returns a `Network` whose state is the latest training batch's mean and variance."""

    def apply(params, state, inputs, *, mask=None, key=None, train=False):
        params = jax.tree.map(lambda leaf: leaf.astype(dtype), params)
        x = project_inputs(params, inputs)
        if layer_name == "batch_norm":
            # The stock layer still holds mean 0 and variance 1, so it only scales and shifts.
            x = x.astype(jnp.float32)
            state = (x.mean((0, 1)), x.var((0, 1))) if train else state
            x = ((x - state[0]) / jnp.sqrt(state[1] + 1e-5)).astype(dtype)
        return pool_tokens(params, x).astype(jnp.float32), state

    def is_normalization(path, _):
        return layer_name in NORMALIZATION_LAYERS and "layer" in jax.tree_util.keystr(path)

    return metajax.Network(
        lambda key, inputs: (initial_params, (jnp.zeros(WIDTH), jnp.ones(WIDTH))),
        apply,
        lambda inputs: jax.tree.map_with_path(is_normalization, initial_params),
    )


def predict_by_explicit_loop(reference, params, task, adapt_body):
    """Returns the inductive and transductive logits after full-batch SGD on the support set."""

    def compute_logits(params, inputs, statistics=None):
        features, statistics = reference.apply(
            params["body"], statistics, inputs, train=statistics is None
        )
        return features @ params["head"]["kernel"] + params["head"]["bias"], statistics

    def compute_loss(params):
        logits, _ = compute_logits(params, task.support.inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, task.support.targets).mean()

    for _ in range(INNER_STEPS):
        updated_params = jax.tree.map(
            lambda param, gradient: param - INNER_LR * gradient,
            params,
            jax.grad(compute_loss)(params),
        )
        params = updated_params if adapt_body else {**updated_params, "body": params["body"]}
    _, statistics = compute_logits(params, task.support.inputs)
    return tuple(
        compute_logits(params, task.query.inputs, batch_statistics)[0]
        for batch_statistics in (statistics, None)
    )


GRADIENT_OPTIONS = {
    "inner_lr": INNER_LR,
    "inner_steps": INNER_STEPS,
    "head_init": jax.nn.initializers.normal(1.0),
}
LEARNERS = {
    "maml": functools.partial(metajax.maml, **GRADIENT_OPTIONS),
    "protonet": functools.partial(metajax.protonet, scale=1.0),
    "maml++": functools.partial(metajax.maml_plus_plus, **GRADIENT_OPTIONS),
    "anil": functools.partial(metajax.anil, **GRADIENT_OPTIONS),
    "r2d2": functools.partial(metajax.r2d2, ridge=1.0, scale=1.0),
    "reptile": functools.partial(metajax.reptile, **GRADIENT_OPTIONS),
    "metasgd": functools.partial(metajax.metasgd, **GRADIENT_OPTIONS),
    "metaoptnet": functools.partial(metajax.metaoptnet, cost=1.0),
    "fomaml": functools.partial(metajax.fomaml, **GRADIENT_OPTIONS),
    "imaml": functools.partial(metajax.imaml, damping=1.0, cg_steps=2, **GRADIENT_OPTIONS),
    "pretrain": functools.partial(
        metajax.pretrain, inner_lr=INNER_LR, eval_inner_steps=2, classes=WAYS
    ),
}


def make_task(layer_name, dtype):
    """Returns a task, and the same task with one padding example in each batch."""
    rng, labels = np.random.default_rng(0), np.arange(5) % WAYS
    if layer_name == "embedding":
        inputs = rng.integers(VOCABULARY_SIZE, size=(2, 5, TOKEN_COUNT))
    else:
        inputs = jnp.asarray(rng.normal(1, 1, size=(2, 5, TOKEN_COUNT, WIDTH)), dtype)
    task = metajax.Task(*(metajax.Batch(x[:4], labels[:4]) for x in inputs))
    padded_task = metajax.Task(*(metajax.Batch(x, labels, np.arange(5) < 4) for x in inputs))
    return jax.tree.map(jnp.asarray, (task, padded_task))


def list_cases():
    """Yields every layer and framework, with dtypes and learners cycled to limit compilation."""
    pairs, dtypes = itertools.product(LAYERS, FRAMEWORKS), itertools.cycle(("float32", "bfloat16"))
    cases = [(*pair, dtype) for pair, dtype in zip(pairs, dtypes, strict=False)]
    for case, learner_name in zip(cases, itertools.cycle(LEARNERS)):
        is_quick = case == ("batch_norm", "linen", "float32")
        yield pytest.param(*case, learner_name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("layer_name", "framework", "dtype", "learner_name"), list(list_cases()))
def test_stock_layer_matches_the_frameworks_evaluation_mode(
    layer_name, framework, dtype, learner_name
):
    dtype = jnp.dtype(dtype).type
    task, padded_task = make_task(layer_name, dtype)
    network, project_inputs, pool_tokens = FRAMEWORKS[framework](
        layer_name, dtype, task.support.inputs
    )
    learner = LEARNERS[learner_name](network, WAYS)
    params, state = jax.jit(learner.init)(KEY, padded_task)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}

    @jax.jit
    def compute_gradient(key):
        return jax.grad(learner.objective, has_aux=True)(params, state, key, padded_task, 0)

    gradient, (trained_state, _) = compute_gradient(KEY)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert has_different_leaves(gradient, compute_gradient(jax.random.key(1))[0], 1e-3) == (
        layer_name in NOISY_LAYERS
    )
    if layer_name == "batch_norm":
        assert has_different_leaves(trained_state, state)
    else:
        assert_trees_equal(trained_state, state)

    def predict_queries(learner, state, task):
        adapted = learner.adapt(params, state, KEY, task.support)
        inductive = learner.predict(adapted, task.query.inputs)
        return inductive[:4], learner.transduce(adapted, task.query.inputs, task.query.mask)[:4]

    @jax.jit
    def predict_expected(params, task):
        body, _ = network.init(KEY, task.support.inputs)
        reference = make_reference_network(layer_name, dtype, body, project_inputs, pool_tokens)
        if learner_name in ("maml", "fomaml", "reptile", "anil"):
            return predict_by_explicit_loop(reference, params, task, learner_name != "anil")
        reference_learner = LEARNERS[learner_name](reference, WAYS)
        _, (state, _) = reference_learner.objective(
            params, reference_learner.init(KEY, task)[1], KEY, task, 0
        )
        return predict_queries(reference_learner, state, task)

    actual = jax.jit(functools.partial(predict_queries, learner))(trained_state, padded_task)
    assert_trees_close(
        actual, predict_expected(params, task), 1e-3 if dtype == np.float32 else 0.04
    )
