"""A run that starts from a trained network has exactly its weights, and none of its test data."""

import shutil

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import metajax
from experiments.supervised import resolve_config
from metajax import InputError
from metajax.runs import checkpoints
from metajax.runs.resumable_loop import TrainingInterrupted
from metajax.runs.run_directory import RunDirectory
from tests.commands import TINY_RUN, raise_sigterm_after_each_record
from tests.support import LEARNERS, WAYS, TinyNetwork, assert_trees_equal, make_sampler
from tests.test_duplicates import encode_image, make_photo
from tests.test_sources import CIFAR_CLASSES, make_image_files, write_files

KEY = jax.random.key(0)
TASK = jax.jit(make_sampler())(KEY)
NETWORK = metajax.lift(TinyNetwork(0.9))
COMMAND_VALUES = {
    **TINY_RUN,
    "algo": "protonet",
    "network": "mlp",
    "ways": 2,
    "queries": 1,
    "train_shots": 1,
    "train_queries": 1,
    "optimizer": "adam",
    "validations": 0,
}


def make_source(learner):
    """Returns a model whose weights and statistics all differ from new ones."""
    model = jax.tree.map(
        lambda leaf: leaf + 1 if eqx.is_inexact_array(leaf) else leaf, learner.init(KEY, TASK)
    )
    return metajax.TrainedModel(learner, *model, None)


def read_arrays(run_path):
    return checkpoints.restore_latest(run_path / "checkpoints")


@pytest.mark.parametrize("build", [metajax.maml, metajax.metasgd, metajax.reptile, metajax.r2d2])
def test_learner_starts_from_source_body_and_its_own_head(build):
    source = make_source(LEARNERS["pretrain"])
    params, state = build(metajax.warm_start(NETWORK, source), WAYS).init(KEY, TASK)
    cold_params, _ = build(NETWORK, WAYS).init(KEY, TASK)
    params, cold_params = (tree.get("weights", tree) for tree in (params, cold_params))
    assert_trees_equal(params["body"], source.params["body"])
    assert_trees_equal(state["body"], source.state["body"])
    assert_trees_equal(params["head"], cold_params["head"])


@pytest.mark.parametrize("build", [metajax.protonet, metajax.metasgd])
@pytest.mark.parametrize(
    "make_model",
    [lambda: nnx.Linear(6, 4, rngs=nnx.Rngs(0)), lambda: eqx.nn.MLP(6, 4, 5, 1, key=KEY)],
)
def test_saved_file_starts_any_framework(make_model, build, tmp_path, allow_rank_promotion):
    network = metajax.lift(make_model())
    learner, params, state, _ = make_source(build(network, WAYS))
    metajax.save(tmp_path / "model.npz", learner, params, state, TASK)
    warm_network = metajax.warm_start(network, tmp_path / "model.npz")
    inputs, body = TASK.support.inputs, params.get("weights", params)["body"]
    expected, _ = network.apply(body, state["body"], inputs)
    assert_trees_equal(warm_network.apply(*warm_network.init(KEY, inputs), inputs)[0], expected)


def test_frozen_source_starts_a_trainable_network_and_the_reverse():
    source = make_source(metajax.protonet(NETWORK, WAYS))
    learner = metajax.protonet(metajax.freeze(metajax.warm_start(NETWORK, source)), WAYS, scale=1)
    trained = metajax.train(learner, make_sampler(), optax.sgd(1.0), steps=1, progress=False)
    params, _ = metajax.warm_start(NETWORK, trained).init(KEY, TASK.support.inputs)
    assert_trees_equal(params, source.params["body"])


def test_mismatched_source_is_refused():
    network = metajax.warm_start(NETWORK, make_source(LEARNERS["protonet"]))
    with pytest.raises(InputError, match=r"does not match its warm start.*Dense_0\.kernel"):
        network.init(KEY, np.ones((2, 7), np.float32))
    network = metajax.warm_start(NETWORK, make_source(LEARNERS["maml++"]))
    with pytest.raises(InputError, match=r"does not match its warm start.*norm\.\w+"):
        network.init(KEY, TASK.support.inputs)
    with pytest.raises(InputError, match="got a dict"):
        metajax.warm_start(NETWORK, {})


def test_pretraining_is_shortened_with_steps_and_absent_at_zero():
    def resolve(**values):
        return resolve_config("mini_imagenet", {"algo": "protonet", **values})

    default = resolve()
    assert default.pretrain_steps == resolve(algo="pretrain").steps
    assert resolve(steps=default.steps // 4).pretrain_steps == default.pretrain_steps // 4
    assert resolve(steps=10 * default.steps).pretrain_steps == default.pretrain_steps
    assert resolve(pretrain_steps=0).steps > default.steps
    assert resolve(algo="pretrain", pretrain_steps=0) == resolve(algo="pretrain")
    assert resolve(algo="maml") == resolve(algo="maml", pretrain_steps=0)
    assert resolve(backbone="dinov2").pretrain_steps == 0


@pytest.mark.slow
def test_own_pretraining_equals_warm_start_and_resumes(run_experiment, tmp_path):
    write_files(tmp_path / "cifar_fs", make_image_files(CIFAR_CLASSES, "{name}/{j}.png", 32, 5))
    values = {**COMMAND_VALUES, "pretrain_steps": 10}
    with (
        raise_sigterm_after_each_record(),
        pytest.raises(TrainingInterrupted, match="saved at step 5"),
    ):
        run_experiment("cifar_fs", **values)
    result = run_experiment("cifar_fs", **values)
    pretraining_result = RunDirectory(tmp_path / "run/pretraining").read_json("result.json")
    assert pretraining_result["config"]["eval_on"] == "val"
    assert result["warm_start_seconds"] == pretraining_result["seconds"]

    source_values = {"steps": 10, "filters": 4, "queries": 1, "eval_episodes": 2, "validations": 0}
    source_result = run_experiment(
        "cifar_fs", "source", algo="pretrain", network="mlp", **source_values
    )
    values = {**COMMAND_VALUES, "network": None, "filters": None}
    warm_result = run_experiment("cifar_fs", "warm", warm_start="source", **values)
    assert_trees_equal(read_arrays(tmp_path / "warm"), read_arrays(tmp_path / "run"))
    assert warm_result["config"] == result["config"]
    assert warm_result["warm_start_seconds"] == source_result["seconds"]

    with pytest.raises(InputError, match="weights from --warm_start changed"):
        run_experiment("cifar_fs", "warm", **COMMAND_VALUES)
    with pytest.raises(InputError, match="fixes network at 'mlp'; got --network=conv4"):
        run_experiment("cifar_fs", "other", warm_start="source", network="conv4")
    with pytest.raises(InputError, match="does not match its warm start"):
        run_experiment("glyphs", "other", warm_start="source")
    shutil.copy(tmp_path / "cifar_fs/apple/0.png", tmp_path / "cifar_fs/whale/0.png")
    with pytest.raises(InputError, match="test classes may hold its training images"):
        run_experiment("cifar_fs", "other", warm_start="source", **values)
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_images_of_any_earlier_run_cannot_be_tested(run_experiment, tmp_path):
    def run_on_classes(run_name, train_names, test_names, **values):
        files = {
            f"{part}/{name}/{index}.png": encode_image(make_photo(10 * ord(name) + index))
            for part, names in (("train", train_names), ("test", test_names))
            for name in names
            for index in range(2)
        }
        write_files(tmp_path / f"{run_name}-data", files)
        values = {**COMMAND_VALUES, "image_size": 4, **values}
        run_experiment("images", run_name, data_dir=f"{run_name}-data", **values)

    run_on_classes("first", "ab", "cd")
    run_on_classes("second", "cd", "ef", warm_start="first")
    with pytest.raises(InputError, match=r"--warm_start was trained on the image .*test/a/0\.png"):
        run_on_classes("third", "ef", "ag", warm_start="second")

    run_directory = RunDirectory(tmp_path / "first")
    metadata = run_directory.read_metadata()
    del metadata["data"]["train_digests"]  # As in format 1.
    run_directory.write_json("run.json", metadata)
    with pytest.raises(InputError, match="trained on a class named 'a'"):
        run_on_classes("third", "ef", "ag", warm_start="first")
