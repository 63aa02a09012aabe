"""Pytrees, per-task values and losses that call the network, in serving, files and sweeps."""

import collections
import dataclasses
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import Batch, InputError, PerTask, Task
from metajax.runs.task_shapes import decode_task_shapes, encode_task_shapes
from metajax.training import plots
from tests.support import assert_trees_close
from tests.test_serving import INPUTS, LABELS, LINEAR_NETWORK, make_model, record_compilations

X = INPUTS[:, 0]
RATE = 0.1


class Inputs(NamedTuple):
    x: jax.Array
    shift: PerTask
    scale: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Points:
    x: jax.Array


def make_inputs(count, scale=2.0):
    # The vector has the length of a padded size.
    return Inputs(X[:count], PerTask(np.full(6, scale / 6, np.float32)), scale)


def apply_line(params, inputs):
    value = params["slope"] * inputs.x + params["gain"] * inputs.shift.sum()
    return {"value": value, "scale": inputs.scale}


@metajax.network_loss
def compute_residual(model, batch):
    """Returns the squared residual of `u'(x) = scale * x`."""
    x = batch.inputs.x
    _, slopes = jax.jvp(lambda x: model(batch.inputs._replace(x=x))["value"], (x,), (x * 0 + 1,))
    return (slopes - batch.inputs.scale * x) ** 2


def build_line_learner(rate=RATE, apply=apply_line):
    network = metajax.lift(apply, {"slope": jnp.zeros(()), "gain": jnp.float32(3)})
    network = metajax.freeze(network, lambda path: path == "gain")
    return metajax.maml(network, loss=compute_residual, inner_lr=rate, inner_steps=1)


def compute_expected_outputs(support_count, query_count, scale):
    slope = 2 * RATE * scale * X[:support_count].mean()
    return {"value": slope * X[:query_count] + 3 * scale, "scale": np.float32(scale)}


@pytest.fixture(scope="module")
def line_model(tmp_path_factory):
    path, task = (
        tmp_path_factory.mktemp("line") / "model.npz",
        Task(*[Batch(make_inputs(4), None)] * 2),
    )
    metajax.save(path, *make_model(build_line_learner(), task)[:3], task)
    return metajax.load(path, learner=build_line_learner())


def test_loaded_model_pads_examples_and_takes_new_per_task_values_without_compiling(line_model):
    def assert_closed_form(support_count, query_count, scale):
        predictor = line_model.adapt(make_inputs(support_count, scale), None)
        outputs = predictor.predict(make_inputs(query_count, scale))
        assert_trees_close(outputs, compute_expected_outputs(support_count, query_count, scale))

    assert_closed_form(4, 5, 0.0)
    with record_compilations() as names:
        assert_closed_form(5, 4, 1.5)
        assert_closed_form(6, 6, np.float32(-4))
    assert names == []


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (make_inputs(4)._replace(shift=np.ones(6)), r"Wrap an array .* in metajax.PerTask"),
        (make_inputs(4)._replace(shift=PerTask(np.ones(5))), r"PerTask\(\(6,\)\).* as in training"),
        (make_inputs(4)._replace(scale=np.nan), "got the scalar nan"),
        (make_inputs(4)._asdict(), "as in training"),
        (make_inputs(4)._replace(x=1.0), "at least one support example"),
    ],
)
def test_invalid_pytrees_are_refused(line_model, inputs, message):
    with pytest.raises(InputError, match=message):
        line_model.adapt(inputs, None)


def test_exported_program_takes_plain_containers_and_embeds_frozen_weights(line_model, tmp_path):
    line_model.export_program(tmp_path / "program", make_inputs(4), None)
    program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes()))
    support, queries = ((X[:n], np.full(6, 0.5, "f"), np.float32(3)) for n in (4, 7))
    outputs = program.call(support, None, np.arange(4) < 3, queries)
    assert_trees_close(outputs, compute_expected_outputs(3, 7, 3.0))


def test_task_shapes_round_trip_through_json():
    inputs = {
        "b": [X[:2], (INPUTS[:2].astype(jnp.bfloat16), None)],
        "a": collections.OrderedDict(z=PerTask({1: INPUTS, 0: 0.5}), y=np.int8(1)),
    }
    task = Task(Batch(inputs, None), Batch(inputs, {"label": LABELS[:2]}))
    decoded = decode_task_shapes(json.loads(json.dumps(encode_task_shapes(task), sort_keys=True)))
    assert jax.tree.structure(decoded) == jax.tree.structure(task)
    for actual, expected in zip(*map(jax.tree.leaves, (decoded, task)), strict=True):
        assert (actual.shape, actual.dtype) == (np.shape(expected), jnp.result_type(expected))


def test_load_asks_for_a_sampler_if_the_task_has_a_custom_class(tmp_path):
    learner = metajax.maml(metajax.lift(lambda w, points: w * points.x, jnp.ones(())))
    path, task = tmp_path / "model.npz", Task(*[Batch(Points(X[:2]), X[:2])] * 2)
    metajax.save(path, learner, *learner.init(jax.random.key(0), task), task)
    with pytest.raises(InputError, match=r"contain a Points.*`sampler`"):
        metajax.load(path, learner=learner)
    assert metajax.load(path, learner=learner, sampler=task).params["body"] == 1


def test_list_is_a_container_if_it_was_in_training_or_cannot_be_one_array(tmp_path):
    learner = metajax.Learner(
        lambda key, task: ({}, {}), lambda *_: (), lambda _, pair: pair[0] - pair[1], None
    )
    inputs, model = [X[:4], X[4:8]], metajax.TrainedModel(learner, {}, {})
    outputs = model.adapt([X[:4], 1.0], None, pad=False).predict([X[:3], 2.0])
    assert_trees_close(outputs, X[:3] - 2)
    with pytest.raises(InputError, match="in a tuple or a dict"):
        model.adapt(inputs, X[:4])
    metajax.save(tmp_path / "model", *model[:3], Task(*[Batch(inputs, inputs)] * 2))
    predictor = metajax.load(tmp_path / "model", learner=learner).adapt(inputs, inputs, pad=False)
    assert_trees_close(predictor.predict(inputs), X[:4] - X[4:8])


def test_output_without_an_example_axis_is_refused_instead_of_truncated():
    predict = lambda _, x: {"value": x, "embedding": jnp.ones(7)}
    model = metajax.TrainedModel(metajax.Learner(None, lambda *_: (), predict, None), {}, {})
    with pytest.raises(InputError, match=r"Return any other array in metajax\.PerTask"):
        model.adapt(X[:2], None, pad=False).predict(X[:2])


def test_labels_are_checked_in_a_pytree_and_against_the_inner_loss():
    def ignore_unlabelled(logits, labels):
        return jnp.where(labels < 0, 0, metajax.cross_entropy(logits, labels.clip(0)))

    model = make_model(metajax.protonet(LINEAR_NETWORK, 3))
    with pytest.raises(InputError, match=r"got \[3\]"):
        model.adapt(INPUTS[:2], {"label": [0, 3], "temperature": 1.0}, pad=False)
    model = make_model(metajax.maml(LINEAR_NETWORK, 3, inner_loss=ignore_unlabelled))
    logits = model.adapt(INPUTS[:2], [-1, 2], pad=False).predict(INPUTS[1:2])
    assert logits.argmax() == 2
    with pytest.raises(InputError, match=r"got \[4\]"):
        model.adapt(INPUTS[:2], [0, 4], pad=False)


def sample_line_task(key):
    batch = Batch(make_inputs(4)._replace(scale=jax.random.normal(key)), None)
    return Task(batch, batch)


@pytest.mark.slow
@pytest.mark.parametrize("is_stored", [False, True])
def test_sweep_reports_dict_and_vector_metrics_of_a_network_loss(is_stored, tmp_path):
    @metajax.network_loss
    def compute_errors(model, batch):
        residuals = compute_residual(model, batch)
        return {"residual": residuals, "moments": jnp.stack([batch.inputs.x, 2 * residuals], 1)}

    def build_fn(rate):
        def compute_objective(*args):
            loss, (state, _) = learner.objective(*args)
            return loss, (state, {"parts": {"multiples": loss * jnp.arange(3.0)}})

        learner = build_line_learner(rate, lambda *args: {"value": apply_line(*args)["value"]})
        return learner._replace(objective=compute_objective), optax.sgd(0.1)

    options = {"episodes": 4, "metric": compute_errors}
    results = metajax.run_sweep(
        build_fn,
        sample_line_task,
        grid={"rate": [0.1, 0.2]},
        steps=2,
        test=sample_line_task,
        run_dir=tmp_path if is_stored else None,
        progress=False,
        **options,
    )
    result = results[1]
    scores = metajax.evaluate(build_fn(0.2)[0], *result["model"][:2], sample_line_task, **options)
    assert (result["metric"], result["score"]) == ("residual", pytest.approx(scores.mean, 1e-5))
    assert result["metrics"]["moments/0"]["score"] == pytest.approx(X[:4].mean(), 1e-5)
    assert result["metrics"]["moments/1"]["score"] == pytest.approx(2 * scores.mean, 1e-5)
    record = result["model"].history[-1]
    assert record["parts/multiples/2"] == pytest.approx(2 * record["loss"])
    table = str(metajax.compare(tmp_path if is_stored else results))
    assert "residual" in table
    assert f"{scores.mean:.3f}"[:-1] in table


def test_sweep_refuses_an_iterable_by_name():
    with pytest.raises(InputError, match=r"as test, .* got a list"):
        metajax.run_sweep(None, sample_line_task, test=[sample_line_task], steps=1)


def test_plots_draw_the_entries_of_a_vector_on_one_axes():
    record = {"step": 1, "loss": 1.0} | {f"errors/{i}": float(i) for i in range(200)}
    loss_axes, error_axes = plots.plot_learning_curve([record]).axes
    assert (len(loss_axes.lines), len(error_axes.lines)) == (1, 200)
    train_state = metajax.TrainState.create({}, {}, (), 0)._replace(history=(record,))
    axes = metajax.plot_learning_curves(train_state, "errors", axes=plots.create_figure()[1][0])
    assert [line.get_ydata()[0] for line in axes.lines] == list(range(200))
    metrics = {name: metajax.Scores(np.ones((2, 1)), name) for name in ("mae", "psnr")}
    axes = metajax.plot_adaptation_curves(metrics, axes=plots.create_figure()[1][0])
    assert axes.get_ylabel() == "mae, psnr"
