"""Saving, rotating and restoring checkpoints, including those of earlier formats."""

import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

import metajax
from metajax import InputError, trees
from metajax.data.sinusoid import sinusoids
from metajax.registry.builders import build_optimizer
from metajax.runs import checkpoints, resumable_loop
from metajax.runs.run_directory import RunDirectory
from tests.support import assert_trees_close, assert_trees_equal, has_different_leaves


def test_load_warns_when_best_model_is_absent(tmp_path, caplog):
    run = RunDirectory(shutil.copytree(Path(__file__).parent / "stored/format-1", tmp_path / "run"))
    arrays = checkpoints.restore_latest(run.checkpoint_directory)
    shutil.rmtree(run.checkpoint_directory)
    # As when a finished run's last checkpoint is damaged, and it had not yet validated.
    arrays |= {"train.step": 1, "best.score": -np.inf}
    tree = unflatten_dict(arrays, sep=".")
    checkpoints.save_checkpoint(run.checkpoint_directory, 1, tree)
    last = metajax.load(run.path, keep="last")
    assert (last.config.steps, caplog.text) == (1, "")
    assert_trees_equal(metajax.load(run.path, keep="best").params, last.params)
    assert "taking its last model" in caplog.text


def test_restore_skips_corrupt_checkpoint(tmp_path):
    rng = np.random.default_rng(0)
    states = [{"w": rng.normal(size=5000)} for _ in range(3)]
    for step, tree in enumerate(states):
        checkpoints.save_checkpoint(tmp_path, step, tree)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
    largest = max(
        (p for p in (tmp_path / "2").rglob("*") if p.is_file()), key=lambda p: p.stat().st_size
    )
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    assert_trees_equal(checkpoints.restore_latest(tmp_path), states[1])
    # The resumed run saves before it reaches the corrupt step, which must not displace step 1.
    shutil.move(tmp_path / "2", tmp_path / "9")
    checkpoints.save_checkpoint(tmp_path, 3, states[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "3"]
    for path in tmp_path.rglob("manifest.ocdbt"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match="damaged"):
        checkpoints.restore_latest(tmp_path)


@pytest.mark.core
def test_stored_run_of_format_1_reproduces_its_scores():
    directory = Path(__file__).parent / "stored/format-1"
    learner, params, state, config = metajax.load(directory)
    scores = metajax.evaluate(
        learner,
        params,
        state,
        sinusoids(config.shots, config.queries),
        episodes=config.eval_episodes,
    )
    assert_trees_close(scores.curve, RunDirectory(directory).read_json("result.json")["mse"], 1e-3)
    assert has_different_leaves(scores.curve[0], scores.curve[-1])
    with pytest.raises(InputError, match="1-way head; got ways=3"):
        metajax.load(directory, ways=3)


def test_checkpoint_without_dropped_step_count_resumes(tmp_path):
    run = RunDirectory(shutil.copytree(Path(__file__).parent / "stored/format-1", tmp_path / "run"))
    learner, params, _, config = metajax.load(run.path, keep="last")
    optimizer = build_optimizer(config)
    start = metajax.init(learner, sinusoids(config.train_shots, config.train_queries), optimizer)
    resumed = resumable_loop.restore_checkpoint(run, start).train
    assert_trees_equal(resumed.params, params)
    assert (resumed.step, resumed.dropped_steps) == (250, 0)


def test_any_pytree_round_trips(tmp_path):
    tree = {
        "a.b": np.float32(1),
        "a": {"b": np.float32(2), "c/d": jnp.full(2, 3, jnp.bfloat16), "%2E": np.complex64(1j)},
        "empty": np.zeros((0, 3), np.int32),
        "items": [np.array(True), None, (np.uint8(4),)],
        "key": jax.random.key(5, impl="rbg"),
    }
    checkpoints.save_checkpoint(tmp_path, 0, tree)
    template = jax.eval_shape(lambda: tree)
    restored = checkpoints.fill_template(template, checkpoints.restore_latest(tmp_path))
    chex.assert_trees_all_equal_dtypes(restored, tree)
    chex.assert_trees_all_equal(trees.unwrap_keys(restored), trees.unwrap_keys(tree))


def test_export_refuses_the_model_that_it_lacks(tmp_path):
    metajax.export(Path(__file__).parent / "stored/format-1", tmp_path / "model.npz")
    with pytest.raises(InputError, match="has only the last model; got keep='best'"):
        metajax.load(tmp_path / "model.npz", keep="best")
