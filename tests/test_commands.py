"""The experiments, from flags to run directory."""

import json

import filelock
import jax
import numpy as np
import pytest

import metajax
from metajax import InputError, classify
from metajax.data.images import decoding
from metajax.data.readers import files
from metajax.registry.catalog import METHODS
from metajax.runs import checkpoints, resumable_loop
from metajax.runs.run_directory import RunDirectory
from tests.commands import TINY_RUN, raise_sigterm_after_each_record, run_module
from tests.support import assert_trees_close, assert_trees_equal
from tests.test_dinov2 import write_small_dinov2
from tests.test_sources import (
    CIFAR_CLASSES,
    MINI_IMAGENET_LAYOUTS,
    encode_pixels,
    make_image_files,
    make_mini_imagenet_files,
    write_files,
)


@pytest.fixture
def cifar_values(tmp_path):
    write_files(
        tmp_path / "cifar_fs", make_image_files(CIFAR_CLASSES, "{name}/{j}.png", 32, count=4)
    )
    return {**TINY_RUN, "queries": 1, "train_queries": 1, "train_ways": 5, "pretrain_steps": 0}


@pytest.mark.slow
def test_glyphs_command_writes_run_directory(tmp_path):
    process = run_module(
        "experiments.glyphs", *(f"--{k}={v}" for k, v in TINY_RUN.items()), cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    (directory,) = (tmp_path / "runs").iterdir()
    result = json.loads((directory / "result.json").read_text())
    last = process.stdout.splitlines()[-1]
    assert all(word in last for word in ("synthetic", "transductive", f"{result['accuracy']:.2%}"))
    assert result.keys() >= {
        "config",
        "versions",
        "device",
        "seconds_per_step",
        "inductive_accuracy",
    }
    protocol = [result[name] for name in ("steps", "episodes", "queries", "split", "transductive")]
    assert protocol == [4, 6, 1, "synthetic", True]
    assert [(r["step"], "val_accuracy" in r) for r in RunDirectory(directory).read_records()] == [
        (2, True),
        (4, True),
    ]
    assert (directory / "learning_curve.png").stat().st_size > 5000
    assert metajax.load(directory).params["head"]["kernel"].shape == (16, 5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["experiments.omniglot", "--algo=mamml"], "--algo must be one of maml, fomaml"),
        (["experiments.mini_imagenet"], "No mini-ImageNet images found"),
    ],
)
def test_invalid_flag_prints_one_line_and_creates_no_directory(tmp_path, args, message):
    process = run_module(*args, cwd=tmp_path)
    assert process.returncode == 1
    (line,) = process.stderr.splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_help_omits_advanced_options(tmp_path):
    text = run_module("experiments.omniglot", "--help", cwd=tmp_path).stdout
    assert "--ways" in text
    assert "--svm_cost" not in text
    assert len(text.splitlines()) < 40


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"shots": 4}, "at least 5 examples .* shots=4 and queries=1; got 4"),
        ({"ways": 21}, "Expected ways <= 20.*got ways=21"),
        ({"ways": 1}, "at least 2 ways"),
        ({"train_ways": 7}, "--train_ways must match"),
        ({"train_queries": 0}, "requires --train_queries >= 1; got 0"),
        (
            {"algo": "reptile", "inner_steps": 1, "train_shots": 2},
            "requires --inner_steps >= 2; got 1",
        ),
        ({"mirror": True}, "--mirror=True has no effect"),
        ({"svm_cost": 3.0}, "--svm_cost=3.0 has no effect .* --algo=maml"),
        ({"network": "resnet12"}, "--filters=4 has no effect .* --network=resnet12"),
        ({"algo": "pretrain", "head": "centroid", "inner_lr": 0.5}, "--inner_lr=0.5 has no effect"),
        ({"from_run": "first", "warm_start": "second"}, "allows no --warm_start"),
        ({"early_stopping_rounds": 2, "validations": 0}, "requires validation"),
        ({"meta_batch": 0}, "--meta_batch must be at least 1"),
        ({"outer_lr": float("nan")}, "--outer_lr must be"),
    ],
)
def test_invalid_settings_are_refused_before_run_starts(
    run_experiment, cifar_values, tmp_path, values, message
):
    with pytest.raises(InputError, match=message):
        run_experiment("cifar_fs", **{**cifar_values, **values})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_finished_run_is_protected_and_can_be_retested(run_experiment, cifar_values, tmp_path):
    settings = {**cifar_values, "algo": "protonet"}
    first = run_experiment("cifar_fs", **settings)
    log = (tmp_path / "run/metrics.jsonl").read_bytes()
    assert run_experiment("cifar_fs", **settings) == first
    with pytest.raises(InputError, match="--seed was 0, now 1"):
        run_experiment("cifar_fs", **settings, seed=1)
    with pytest.raises(InputError, match="holds files but no run"):
        run_experiment("cifar_fs", "cifar_fs", **settings)
    with (
        filelock.FileLock(tmp_path / "run/.lock"),
        pytest.raises(InputError, match="Another job"),
    ):
        run_experiment("cifar_fs", **settings | {"steps": 6})

    assert run_experiment("cifar_fs", "same", "run")["accuracy"] == first["accuracy"]
    other = run_experiment(
        "cifar_fs", "other", "run", ways=7, shots=2, queries=1, transductive=True
    )
    assert (other["config"]["ways"], other["transductive"]) == (7, True)
    with pytest.raises(InputError, match="filters is fixed"):
        run_experiment("cifar_fs", "wider", "run", filters=8)
    with pytest.raises(InputError, match=r"is a run of experiments\.cifar_fs"):
        run_experiment("sinusoid", "elsewhere", "run")
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == log


@pytest.mark.slow
def test_signal_saves_checkpoint_and_resume_is_bit_identical(run_experiment, tmp_path):
    settings = {**TINY_RUN, "algo": "pretrain", "steps": 8}
    expected = run_experiment("sinusoid", "whole", **settings)
    with (
        raise_sigterm_after_each_record(),
        pytest.raises(resumable_loop.TrainingInterrupted, match="SIGTERM, and saved at step 2"),
    ):
        run_experiment("sinusoid", **settings)
    RunDirectory(tmp_path / "run").append_record(
        {"step": 6, "loss": 0.0}
    )  # A line that was logged after the last checkpoint.
    assert metajax.load(tmp_path / "run").config.steps == 2
    assert run_experiment("sinusoid", "early", "run")["steps"] == 2
    assert run_experiment("sinusoid", **settings)["mse"] == expected["mse"]
    assert len(expected["mse"]) == 11
    runs = [RunDirectory(tmp_path / name) for name in ("whole", "run")]
    assert_trees_equal(*(checkpoints.restore_latest(each.checkpoint_directory) for each in runs))
    assert_trees_equal(*([(r["step"], r["loss"]) for r in each.read_records()] for each in runs))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"split": "maml"}, "--split is for Omniglot"),
        ({"backbone": "dinov2", "pixels": "drawing"}, "drop --pixels"),
        ({"eval_on": "val"}, "--eval_on=val, but the own split has no such classes"),
    ],
)
def test_images_command_refuses_inapplicable_flags(run_experiment, tmp_path, values, message):
    image = encode_pixels(np.zeros((8, 8, 3), np.uint8))
    classes = ("train/a", "train/b", "test/c", "test/d")
    write_files(tmp_path / "data", {f"{name}/{i}.png": image for name in classes for i in range(2)})
    with pytest.raises(InputError, match=message):
        run_experiment("images", data_dir="data", ways=2, **values)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["fomaml", "imaml"])
def test_later_test_steps_preserve_accuracy_at_30_ways(run_experiment, algo):
    overrides = {"steps": 20, "filters": 16, "validations": 0, "eval_episodes": 12}
    result = run_experiment("glyphs", algo=algo, ways=30, shots=5, **overrides)
    chance, first, *_, last = result["accuracy_by_step"]
    assert first > 5 * chance
    assert last > 0.9 * first


@pytest.mark.slow
@pytest.mark.parametrize("algo", METHODS)
def test_every_method_trains_on_mini_imagenet_layouts(run_experiment, tmp_path, algo):
    """The forms decode to the same arrays (test_sources), so each method meets one in turn."""
    index = list(METHODS).index(algo)
    write_files(
        tmp_path,
        make_mini_imagenet_files(
            MINI_IMAGENET_LAYOUTS[index % len(MINI_IMAGENET_LAYOUTS)], count=3
        ),
    )
    overrides = {
        "queries": 1,
        "train_queries": 1,
        "train_shots": 2,
        "train_ways": 5,
        "validations": 0,
        "pretrain_steps": 0,
    }
    paper = {"preset": "paper", "network": "conv4"}
    if "inner_steps" in METHODS[algo].options_class.get_types():
        paper |= {"inner_steps": 2, "eval_inner_steps": 2}
    run_experiment(
        "mini_imagenet", algo=algo, **{**TINY_RUN, **overrides, **(paper if index % 2 else {})}
    )
    assert all(
        np.isfinite(record["loss"]) for record in RunDirectory(tmp_path / "run").read_records()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        {"algo": "maml", "network": "resnet12", "dropout": 0.1, "eval_inner_steps": 1},
        {"algo": "reptile", "network": "wide", "dropout": 0.1, "inner_steps": 2},
        {"algo": "r2d2", "network": "mlp", "filters": 4},
    ],
)
def test_networks_combine_with_methods(run_experiment, cifar_values, tmp_path, values):
    overrides = {"steps": 2, "validations": 0, "eval_episodes": 2, "filters": None}
    overrides |= {"ways": 2, "train_ways": 2, "train_shots": 1, "optimizer": "adam"}
    run_experiment("cifar_fs", **cifar_values | overrides | values)
    assert np.isfinite(RunDirectory(tmp_path / "run").read_records()[0]["loss"])


@pytest.mark.slow
@pytest.mark.parametrize(("env", "algo"), [("navigation", "maml"), ("ant_dir", "reptile")])
def test_rl_command_trains_and_retests(run_experiment, tmp_path, env, algo):
    overrides = {"steps": 2, "meta_batch": 3, "hidden": 8, "rollouts": 2, "eval_rollouts": 2}
    result = run_experiment("rl", env=env, algo=algo, eval_episodes=3, val_episodes=3, **overrides)
    assert len(result["returns"]) == len(result["ci95"]) == 4
    assert run_experiment("rl", "again", "run")["returns"] == result["returns"]
    with pytest.raises(InputError, match="keep must be one of"):
        metajax.rl.load(tmp_path / "run", keep="Best")
    assert (tmp_path / "run/paths.png").exists() == (env == "navigation")


@pytest.mark.slow
def test_maml_learns_real_omniglot(real_data_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    options = ("--steps=300", "--eval_episodes=300", "--eval_on=val", "--validations=0")
    process = run_module(
        "experiments.omniglot",
        f"--data_dir={real_data_directory}",
        "--run_dir=run",
        *options,
        cwd=tmp_path,
    )
    assert process.returncode == 0, process.stderr
    curve = RunDirectory(tmp_path / "run").read_json("result.json")["accuracy_by_step"]
    assert curve[0] == pytest.approx(0.2, abs=0.04)
    assert curve[-1] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["maml", "r2d2"])
def test_classify_matches_learner_of_images_run(run_experiment, tmp_path, algo):
    names = [f"kind {i}" for i in range(13)]
    rng = np.random.default_rng(0)
    prototypes = {name: rng.integers(0, 200, (20, 30, 3)) for name in names}
    encode_noisy_image = lambda name: encode_pixels(
        (prototypes[name] + rng.integers(0, 50, (20, 30, 3))).astype(np.uint8)
    )
    write_files(
        tmp_path / "data",
        {f"{name}/{j}.png": encode_noisy_image(name) for name in names for j in range(3)},
    )
    settings = {
        **TINY_RUN,
        "algo": algo,
        "ways": 3,
        "image_size": 16,
        "optimizer": "adam",
        "data_dir": "data",
    }
    result = run_experiment("images", **settings)
    split = result["data"]["split"]
    assert [len(split[part]) for part in ("train", "val", "test")] == [7, 3, 3]
    assert result["queries"] == 2
    retested = run_experiment("images", "again", "run", data_dir="data", shots=2)
    assert (retested["data"]["split"], retested["queries"]) == (split, 1)

    paths = [[tmp_path / "data" / name / f"{j}.png" for name in split["test"]] for j in (0, 1)]
    classifier = classify.fit(dict(zip("abc", paths[0], strict=True)), tmp_path / "run")
    probabilities = [list(p.probabilities.values()) for p in classifier.predict(paths[1])]
    learner, *model, _ = metajax.load(tmp_path / "run")
    support, query = (
        np.stack([decoding.read_resized_image(files.make_file(p), 16, 3) for p in x]) for x in paths
    )
    batch = metajax.Batch(np.float32(support / 255), np.arange(3))
    logits = jax.jit(
        lambda: learner.predict(learner.adapt(*model, None, batch), np.float32(query / 255))
    )()
    assert_trees_close(np.array(probabilities), jax.nn.softmax(logits), 1e-3)

    write_files(tmp_path / "data", {"kind 0/0.png": encode_noisy_image("kind 1")})
    with pytest.raises(InputError, match="of the data changed"):
        run_experiment("images", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["images", "cifar_fs"])
def test_experiments_train_on_backbone_features(run_experiment, tmp_path, experiment):
    write_small_dinov2(tmp_path / "weights")
    prototypes = np.random.default_rng(0).integers(0, 250, (100, 32, 32, 3), np.uint8)
    pairs = zip(CIFAR_CLASSES, prototypes, strict=True)
    write_files(
        tmp_path / "cifar_fs",
        {f"{c}/{j}.png": encode_pixels(x + j) for c, x in pairs for j in range(2)},
    )
    settings = {**TINY_RUN, "algo": "protonet", "queries": 1, "train_shots": 1, "train_queries": 1}
    settings["filters"] = None
    result = run_experiment(
        experiment, **settings, data_dir="cifar_fs", backbone=str(tmp_path / "weights")
    )
    assert result["data"]["input_shape"] == [8]
    assert result["accuracy"] > 0.9
    classifier = classify.fit({"a": prototypes[0], "b": prototypes[1]}, tmp_path / "run")
    assert [p.label for p in classifier.predict(prototypes[:2] + 1)] == ["a", "b"]
