"""Frozen parameters are neither trained, copied nor compiled in."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metajax
from metajax import trees
from metajax.train_state import repeat_step
from tests.support import WAYS, assert_trees_close, assert_trees_equal, build_learners, make_sampler

KEY = jax.random.key(0)
TABLE = np.random.default_rng(0).normal(size=(2**16, 6)).astype(np.float32)


def apply_model(params, x):
    return x @ params["small"] + params["table"][jnp.argmax(x, 1)]


def build_network():
    network = metajax.lift(apply_model, {"table": TABLE, "small": np.eye(6, dtype=np.float32)})
    return metajax.freeze(network, {"table": True, "small": False})


@pytest.mark.core
@pytest.mark.slow
def test_training_equals_a_closure_and_returns_the_same_buffer():
    def train(network):
        learner, optimizer = (
            metajax.maml(network, WAYS, inner_steps=2),
            optax.adamw(0.1, weight_decay=0.5),
        )
        return metajax.train(learner, make_sampler(), optimizer, steps=12, progress=False)

    closure = lambda params, x: apply_model({"table": jnp.asarray(TABLE[:6]), **params}, x)
    expected = train(metajax.lift(closure, {"small": np.eye(6, dtype=np.float32)}))
    actual = train(build_network())
    table = actual.params["body"].pop("table").value
    assert_trees_close(actual.params, expected.params)
    assert_trees_equal(table, TABLE)
    assert len(jax.tree.leaves(actual.opt_state)) == len(jax.tree.leaves(expected.opt_state))


@pytest.mark.parametrize(
    "name",
    [
        "maml",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("metasgd", "maml++", "reptile", "imaml", "r2d2")
        ),
    ],
)
def test_compiled_step_has_no_constant_or_copy_of_frozen_parameters(name):
    learner, optimizer = build_learners(lambda _: build_network())[name], optax.adam(0.1)
    step = metajax.meta_step(learner, make_sampler(), optimizer, meta_batch=12, chunk=4)
    steps = repeat_step(step, 3, final_step=3)
    start = metajax.init(learner, make_sampler(), optimizer)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(start)) < 1.1 * TABLE.nbytes
    lowered = jax.jit(lambda steps, state: trees.drop_frozen(steps(state))).lower(steps, start)
    memory = lowered.compile().memory_analysis()
    assert memory.argument_size_in_bytes > TABLE.nbytes > len(lowered.as_text())
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < TABLE.nbytes / 4
    end, _ = steps(start)
    get_table = lambda state: state.params.get("weights", state.params)["body"]["table"].value
    assert get_table(end) is get_table(start)


@pytest.mark.parametrize(
    ("make_arguments", "node_type"),
    [
        (lambda: [nn.Dense(2)], trees.Frozen),
        (
            lambda: [nn.Dense(2), nn.Dense(2, param_dtype=jnp.bfloat16).init(KEY, TABLE[:1])],
            trees.Pretrained,
        ),
        (lambda: [nnx.Linear(6, 2, rngs=nnx.Rngs(0))], trees.Pretrained),
        (lambda: [eqx.nn.Linear(6, 2, key=KEY)], trees.Pretrained),
    ],
    ids=["linen", "linen-variables", "nnx", "equinox"],
)
def test_only_given_weights_count_as_pretrained(make_arguments, node_type):
    network = metajax.freeze(metajax.lift(*make_arguments()), lambda path: "bias" not in path)
    learner = metajax.maml(network, WAYS)
    params, state = metajax.init(learner, make_sampler(), optax.sgd(0.1))[:2]
    nodes = list(filter(trees.is_frozen, jax.tree.leaves(params, trees.is_frozen)))
    assert list(map(type, nodes)) == [node_type]
    outputs, _ = network.apply(
        params["body"], state["body"], TABLE[:3], mask=None, key=None, train=False
    )
    kernel = nodes[0].value if nodes[0].value.shape == (6, 2) else nodes[0].value.T
    assert_trees_close(outputs - outputs[:1], (TABLE[:3] - TABLE[:1]) @ kernel, 1e-2)


def test_selection_without_a_match_lists_the_paths():
    network = metajax.freeze(metajax.lift(nn.Dense(2)), lambda path: "weight" in path)
    with pytest.raises(metajax.InputError, match=r"\['bias', 'kernel'\]"):
        network.init(KEY, TABLE[:1])
