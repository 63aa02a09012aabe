"""Tests that a sweep's members equal separate runs, in memory and stored."""

import csv
import json
import math
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import outer_loop, parallel
from metajax.data.sinusoid import sinusoids
from metajax.runs.run_directory import RunDirectory
from metajax.training import sweep, sweep_grid
from tests.support import WAYS, assert_trees_close, assert_trees_equal, make_sampler

SAMPLER = sinusoids(shots=3, queries=3)
NETWORK = metajax.Network(
    lambda key, inputs: (jax.random.normal(key, (1, 1)), {}),
    lambda weight, state, inputs, **options: (inputs @ weight, state),
)
OPTIONS = {"steps": 25, "meta_batch": 2, "test": SAMPLER, "episodes": 4, "progress": False}


def build_maml(inner_lr=0.01, rate=0.01, inner_steps=1):
    return metajax.maml(NETWORK, inner_lr=inner_lr, inner_steps=inner_steps), optax.sgd(rate, 0.5)


def run_sweep(build_fn=build_maml, sampler=SAMPLER, **options):
    return metajax.run_sweep(build_fn, sampler, **OPTIONS | options)


def train_separately(values, seed):
    learner, optimizer = build_maml(**values)
    return metajax.train(
        learner, SAMPLER, optimizer, steps=25, meta_batch=2, seed=seed, progress=False
    )


def list_groups(build_fn, grid, sampler=SAMPLER):
    task = outer_loop.trace_example_task(sampler)
    groups = sweep_grid.group_points(build_fn, sweep_grid.expand_grid(build_fn, grid), task, task)
    return [[tuple(point.values.values()) for point in group.points] for group in groups]


def compute_absolute_error(outputs, targets):
    return abs(outputs - targets)[:, 0]


@pytest.mark.slow
def test_members_equal_separate_runs_beside_diverged_ones():
    grid = {"rate": [1e30, 0.01], "inner_lr": np.array([0.03, 0.02])}
    results = run_sweep(grid=grid, seeds=[0, 5], metric=compute_absolute_error)
    assert [(x["rate"], x["inner_lr"], x["seed"]) for x in results] == [
        (rate, inner_lr, seed)
        for rate in (1e30, 0.01)
        for inner_lr in (0.03, 0.02)
        for seed in (0, 5)
    ]
    assert [(x["diverged"], math.isnan(x["score"])) for x in results] == [(True, True)] * 4 + [
        (False, False)
    ] * 4
    result, expected = results[-1], train_separately({"inner_lr": 0.02}, seed=5)
    assert_trees_close(tuple(result["model"]), tuple(expected))
    scores = metajax.evaluate(
        build_maml(0.02)[0], *expected[:2], SAMPLER, episodes=4, metric=compute_absolute_error
    )
    np.testing.assert_allclose(result["episode_scores"], scores.values[:, -1], rtol=1e-5)
    assert (result["score"], result["ci95"]) == pytest.approx((scores.mean, scores.ci95), rel=1e-4)
    assert result["metric"] == "compute_absolute_error"
    assert len(repr(result)) < 100
    histories = [[record["loss"] for record in x.history] for x in (result["model"], expected)]
    assert_trees_close(*histories)


def test_only_floats_share_a_program():
    groups = list_groups(build_maml, {"inner_steps": [0, 1], "rate": [0, 0.1, 0.2]})
    assert groups == [[(0, 0)], [(0, 0.1), (0, 0.2)], [(1, 0)], [(1, 0.1), (1, 0.2)]]


@pytest.mark.parametrize(
    "compute_rate",
    [
        lambda value: 0.1 if value > 0.9 else 0.2,
        lambda value: 0.1 if str(value) == "0.5" else 0.2,
        lambda value: value if isinstance(value, float) else 0.5,
        lambda value: 1 - value,  # This is 0 in float32.
    ],
    ids=["branch", "str", "isinstance", "precision"],
)
def test_float_that_is_needed_in_python_is_not_traced(compute_rate):
    def build_fn(value):
        return build_maml(rate=compute_rate(value), inner_steps=0)

    assert list_groups(build_fn, {"value": [0.5, 1 - 1e-9]}) == [[(0.5,)], [(1 - 1e-9,)]]


@pytest.mark.slow
def test_other_floats_are_traced_beside_an_untraceable_one():
    def build_fn(rate, exponent):
        return build_maml(math.pow(10, exponent), rate)

    groups = list_groups(build_fn, {"rate": [0.1, 0.2], "exponent": [-1.0, -2.0]})
    assert groups == [[(0.1, -1.0), (0.2, -1.0)], [(0.1, -2.0), (0.2, -2.0)]]


FLOAT_OPTIONS = {
    metajax.reptile: ["inner_lr"],
    metajax.anil: ["inner_lr"],
    metajax.metasgd: ["inner_lr", "later_rate"],
    metajax.maml_plus_plus: ["inner_lr", "later_rate"],
    metajax.imaml: ["inner_lr", "strength", "damping"],
    metajax.protonet: ["scale"],
    metajax.r2d2: ["ridge", "scale"],
    metajax.metaoptnet: ["cost", "scale"],
}


@pytest.mark.slow
@pytest.mark.parametrize("build_learner", FLOAT_OPTIONS)
def test_float_options_of_learners_and_optax_are_traced(build_learner):
    network = metajax.lift(lambda weights, inputs: inputs @ weights, jnp.eye(6))

    def build_fn(value):
        learner = build_learner(network, WAYS, **dict.fromkeys(FLOAT_OPTIONS[build_learner], value))
        return learner, optax.adamw(
            optax.cosine_decay_schedule(value, 9), value, weight_decay=value
        )

    assert list_groups(build_fn, {"value": [0.1, 0.2]}, make_sampler()) == [[(0.1,), (0.2,)]]


@pytest.mark.slow
def test_chunks_shrink_to_fit_the_memory(monkeypatch):
    assert parallel.choose_member_count(SAMPLER(jax.random.key(0)), jnp.ones(1), meta_batch=2) > 3
    chunk_lengths, train = [], sweep.GroupProgram.train

    def record_chunk(program, members, states):
        chunk_lengths.append(len(members))
        return train(program, members, states)

    monkeypatch.setattr(sweep.GroupProgram, "train", record_chunk)
    monkeypatch.setattr(parallel, "compute_memory_fraction", lambda program: 100)
    results = run_sweep(seeds=range(3))
    assert chunk_lengths == [1, 1, 1]
    assert len({result["score"] for result in results}) == 3


@pytest.mark.slow
def test_stored_sweep_resumes_extends_and_refuses_changes(tmp_path, monkeypatch):
    logged_steps, append_record = [], RunDirectory.append_record

    def interrupt_first_record(directory, record):
        append_record(directory, record)
        logged_steps.append((directory.path.name, record["step"]))
        if len(logged_steps) == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(RunDirectory, "append_record", interrupt_first_record)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(grid={"rate": [0.01, 1e30]}, run_dir=tmp_path)
    resumed, diverged, added = run_sweep(grid={"rate": [0.01, 1e30, 0.02]}, run_dir=tmp_path)
    assert sorted(logged_steps) == [
        (f"rate={rate},seed=0", step) for rate in (0.01, 0.02) for step in (10, 20, 25)
    ] + [("rate=1e+30,seed=0", 10)]
    assert_trees_close(tuple(resumed["model"]), tuple(train_separately({}, seed=0)))
    assert diverged["diverged"]
    assert (diverged["run_dir"] / "diverged.json").exists()

    # `experiment` accepts the directory only for equal code, data and settings.
    learner, optimizer = build_maml(rate=0.02)
    outcome = metajax.experiment(
        added["run_dir"],
        learner,
        SAMPLER,
        optimizer,
        name="sweep",
        settings={"rate": 0.02},
        **OPTIONS,
    )
    assert_trees_equal(outcome.params, added["model"].params)
    assert outcome.result["mse"][-1] == added["score"]
    assert json.loads((added["run_dir"] / "run.json").read_text())["config"]["rate"] == 0.02

    reopened, diverged = run_sweep(grid={"rate": [0.02, 1e30]}, run_dir=tmp_path)
    assert diverged["diverged"]
    assert reopened["score"] == added["score"]
    with pytest.raises(metajax.InputError, match="holds a different run"):
        run_sweep(lambda rate: build_maml(0.05, rate), grid={"rate": [0.02]}, run_dir=tmp_path)
    with pytest.raises(metajax.InputError, match="holds a different run"):
        run_sweep(
            lambda rate: build_maml(0.05, rate), grid={"rate": [0.02]}, seeds=[1], run_dir=tmp_path
        )
    with pytest.raises(metajax.InputError, match="members of another grid"):
        run_sweep(lambda rate: build_maml(0.05, rate), grid={"rate": [0.5]}, run_dir=tmp_path)
    assert len(logged_steps) == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"rate": 0.1}}, r"list of values as grid\['rate'\]; got 0.1"),
        ({"grid": {"rate": []}}, "one or more distinct values"),
        ({"seeds": [1, 1]}, "distinct values in seeds"),
        ({"seeds": [-1]}, "seed"),
        ({"grid": {"seed": [0, 1]}}, r"grid names other than .*got \['seed'\]"),
        ({"steps": 0}, "steps >= 1"),
        ({"build_fn": lambda: build_maml()[0]}, r"\(learner, optimizer\); got Learner"),
        (
            {"build_fn": lambda fn: build_maml(), "grid": {"fn": [lambda: 0, lambda: 1]}},
            "distinct names",
        ),
    ],
)
def test_invalid_arguments_raise_before_any_file_is_written(options, message, tmp_path):
    with pytest.raises(metajax.InputError, match=message):
        run_sweep(**options, run_dir=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_compare_keeps_seeds_of_two_unstored_sweeps_apart():
    results = run_sweep(seeds=[0, 1]) + run_sweep(lambda: build_maml(0.2), seeds=[2])
    rows = csv.DictReader(metajax.compare(results).to_csv().splitlines())
    assert sorted(row["seeds"] for row in rows) == ["1", "2"]
