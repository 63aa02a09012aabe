"""Pretrained parameters are stored as digests, and shared in serving and sweeps."""

import hashlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import InputError, parallel, trees
from metajax.runs import checkpoints, pretrained_digests
from tests.support import WAYS, assert_trees_close, assert_trees_equal, build_learners, make_sampler
from tests.test_freezing import KEY, TABLE, apply_model, build_network

TASK = make_sampler()(KEY)


def build_learner(table=TABLE, inner_lr=0.1, is_frozen=True):
    network = metajax.lift(apply_model, {"table": table, "small": np.eye(6, dtype=np.float32)})
    if is_frozen:
        network = metajax.freeze(network, lambda path: path == "table")
    return metajax.maml(network, WAYS, inner_lr=inner_lr, inner_steps=1)


def count_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def test_digest_covers_dtype_shape_and_values_in_any_layout():
    values = np.arange(6, dtype="<f4").reshape(2, 3)
    expected = hashlib.sha256(b"float32[2, 3]" + values.tobytes()).digest()
    for array in (values, np.asfortranarray(values), values.astype(float), jnp.asarray(values)):
        assert pretrained_digests.compute_digest(array).tobytes() == expected


def test_checkpoint_hashes_an_array_once_and_restores_the_same_buffer(tmp_path, monkeypatch):
    hashed_shapes, hash_values = [], pretrained_digests._hash_values
    monkeypatch.setattr(
        pretrained_digests,
        "_hash_values",
        lambda x: hashed_shapes.append(x.shape) or hash_values(x),
    )
    table = jnp.asarray(TABLE, jnp.bfloat16)
    tree = {"table": trees.Pretrained(table), "random": trees.Frozen(jnp.ones(2))}
    checkpoints.save_checkpoint(tmp_path, 0, tree)
    assert count_bytes(tmp_path) < table.nbytes / 50
    arrays = checkpoints.restore_latest(tmp_path)
    restored = checkpoints.fill_template(tree | {"random": trees.Frozen(jnp.zeros(2))}, arrays)
    assert restored["table"].value is table
    assert_trees_equal(restored, tree)
    assert hashed_shapes == [TABLE.shape]


def test_load_takes_pretrained_values_from_the_learner_and_refuses_others(tmp_path):
    learner, path = build_learner(), tmp_path / "model.npz"
    params, state = metajax.init(learner, make_sampler(), optax.sgd(0.1))[:2]
    metajax.save(path, learner, params, state, TASK)
    assert path.stat().st_size < TABLE.nbytes / 100
    assert_trees_equal(metajax.load(path, learner=build_learner(jnp.array(TABLE))).params, params)
    other_table = TABLE.copy()
    other_table[-1, -1] += 1e-3
    with pytest.raises(InputError, match=r"frozen parameter params\.body\.table .* fingerprint"):
        metajax.load(path, learner=build_learner(other_table))
    with pytest.raises(InputError, match=r"params\.body\.table to be frozen"):
        metajax.load(path, learner=build_learner(jnp.asarray(TABLE), is_frozen=False))
    with pytest.raises(InputError, match=r"do not match `learner.init`.*params\.body\.table"):
        metajax.save(path, build_learner(other_table), params, state, TASK)


def test_randomly_initialised_frozen_parameters_are_stored(tmp_path):
    learner = metajax.maml(metajax.freeze(metajax.lift(nn.Dense(4))), WAYS)
    params, state = learner.init(jax.random.key(3), TASK)
    metajax.save(tmp_path / "model.npz", learner, params, state, TASK)
    assert_trees_equal(metajax.load(tmp_path / "model.npz", learner=learner).params, params)


def get_table(params):
    return params.get("weights", params)["body"]["table"].value


def get_address(array):
    return array.addressable_data(0).unsafe_buffer_pointer()


@pytest.mark.parametrize(
    "name",
    [
        "maml",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("maml++", "reptile", "imaml", "protonet")
        ),
    ],
)
def test_serving_neither_copies_nor_compiles_in_frozen_parameters(name):
    learner = build_learners(lambda _: build_network())[name]
    params, state = metajax.init(learner, make_sampler(), optax.sgd(0.1))[:2]
    model, (inputs, targets, _) = metajax.TrainedModel(learner, params, state), TASK.support
    predictor = model.adapt(inputs, targets, pad=False)
    weights, (program, *results) = model._server.programs.weights, predictor._adaptation
    assert get_address(get_table(params)) in map(get_address, weights)
    for lowered in (
        program.adapt.lower(weights, inputs, targets, None),
        program.predict.lower(weights, *results, inputs),
    ):
        memory = lowered.compile().memory_analysis()
        assert memory.argument_size_in_bytes > TABLE.nbytes > len(lowered.as_text())
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < TABLE.nbytes / 20


@pytest.mark.slow
@pytest.mark.parametrize("is_stored", [False, True])
def test_sweep_members_share_one_copy_of_pretrained_parameters(is_stored, tmp_path, monkeypatch):
    memories, compute_fraction = [], parallel.compute_memory_fraction
    monkeypatch.setattr(
        parallel,
        "compute_memory_fraction",
        lambda program: memories.append(program.memory_analysis()) or compute_fraction(program),
    )

    def run_sweep(table):
        return metajax.run_sweep(
            lambda rate: (build_learner(table, rate), optax.sgd(0.1)),
            make_sampler(),
            grid={"rate": [0.1, 0.2] if is_stored else [1, 0.1, 0.2]},  # The integer is a group.
            steps=2,
            meta_batch=2,
            test=make_sampler(),
            episodes=4,
            run_dir=tmp_path if is_stored else None,
            progress=False,
        )

    results = run_sweep(TABLE)
    assert len({get_address(get_table(result["model"].params)) for result in results}) == 1
    assert len(memories) > (1 if is_stored else 2)  # Each group has a step and a test.
    for memory in memories:
        assert TABLE.nbytes < memory.argument_size_in_bytes < 1.2 * TABLE.nbytes
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < TABLE.nbytes / 4
    learner, params = build_learner(inner_lr=0.2), results[-1]["model"].params
    if is_stored:
        assert count_bytes(tmp_path) < TABLE.nbytes / 10
        assert_trees_equal(metajax.load(results[-1]["run_dir"], learner=learner).params, params)
        with pytest.raises(InputError, match="holds a different run"):
            run_sweep(TABLE + 1)
    else:
        options = {"steps": 2, "meta_batch": 2, "progress": False}
        expected = metajax.train(learner, make_sampler(), optax.sgd(0.1), **options)
        assert_trees_close(params, expected.params)
