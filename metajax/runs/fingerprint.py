"""Identifies a user's experiment by its program and data, because its settings are in closures."""

import hashlib
import zlib
from collections.abc import Callable, Sequence

import jax
import numpy as np
import optax

from metajax import outer_loop, tracing, trees
from metajax.data.disk_arrays import DiskArray, RowReader
from metajax.runs.pretrained_digests import compute_digest
from metajax.runs.task_shapes import encode_task_shapes
from metajax.runs.versions import get_versions
from metajax.train_state import StepFn, TrainState
from metajax.training.episode_scoring import compute_metrics
from metajax.types import JsonObject, Learner, Loss, PyTree, Sampler

_MIN_TABLE_SIZE = 64  # Smaller constants can be a library's own, and differ between its releases.
_PROBED_STEPS = (0, 30, 1000, 30_000)
# Rounding differs between releases, and accelerators multiply in lower precision.
_PROBE_RELATIVE_TOLERANCE = 1e-2
_PROBE_METRIC_TOLERANCE = 1e-4


def _unwrap_readers(tree: PyTree) -> PyTree:
    """Returns arrays on disk as leaves, so that they get the fingerprint of arrays in memory."""
    return jax.tree.map(
        lambda node: node.array if isinstance(node, RowReader) else node,
        tree,
        is_leaf=lambda node: isinstance(node, RowReader),
    )


def _compute_checksum(arrays: PyTree) -> int:
    checksums = [
        leaf.checksum
        if isinstance(leaf, DiskArray)
        else zlib.crc32(np.ascontiguousarray(leaf).view(np.uint8).data)
        for leaf in jax.tree.leaves(trees.unwrap_keys(_unwrap_readers(arrays)))
    ]
    return zlib.crc32(repr(checksums).encode())


def compute_program_digest(function: Callable[..., PyTree], *args: PyTree) -> str | None:
    """Returns a hash of `function`'s program for the shapes of `args`, with all its constants.

    Returns `None` if the program calls back into Python code, which no hash covers.
    """
    args = _unwrap_readers(args)
    # Unsharded shapes make the program independent of the number of devices.
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), args)
    # Pretrained arrays have their own digest, and as results they would become constants.
    traced = jax.jit(lambda *values: trees.remove_pretrained(function(*values))[0]).trace(*shapes)
    primitives = {equation.primitive.name for equation in tracing.list_equations(traced.jaxpr)}
    if primitives & {"pure_callback", "io_callback"}:
        return None
    # The text can omit the arrays of a closure.
    checksum = _compute_checksum(tracing.list_constants(traced.jaxpr))
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    return hashlib.sha256(f"{text}{checksum}".encode()).hexdigest()[:16]


def compute_test_checksum(sampler: Sampler, episode_count: int) -> str | None:
    """Returns a value that is equal for two tests only if they have the same episodes."""
    sampler = outer_loop.replicate_sampler(sampler)
    digest = compute_program_digest(lambda sample, key: sample(key), sampler, jax.random.key(0))
    return digest and f"{digest}-{_compute_checksum(sampler):08x}-{episode_count}"


def describe_program(digest: str | None, initial_state: TrainState) -> JsonObject:
    """Returns the entries of `data` that are comparable only under equal releases and platforms."""
    environment = "metajax {metajax}, jax {jax}, flax {flax}, optax {optax}".format(
        **get_versions()
    )
    environment += f", {jax.default_backend()}"
    # Rounded, because another number of devices or another processor may change the last bits.
    norm = optax.tree.norm(trees.select_inexact((initial_state.params, initial_state.state)))
    entries = {f"start on {environment}": f"norm {norm:.4g}"}
    if arrays := trees.remove_pretrained(initial_state.params)[1]:  # Comparable in any release.
        digests = np.concatenate([compute_digest(array) for array in arrays])
        entries["frozen_sha256"] = hashlib.sha256(digests.tobytes()).hexdigest()[:16]
    return entries | ({f"program on {environment}": digest} if digest else {})


def is_program_comparable(stored_data: JsonObject, data: JsonObject) -> bool:
    """Returns whether both have a digest from the same releases and platform."""
    return any(name.startswith("program") and name in stored_data for name in data)


def compute_table_checksum(function: Callable[..., PyTree], *args: PyTree) -> int:
    """Returns a checksum of the large arrays that `function` reads, equal under any release."""
    constants = tracing.list_constants(tracing.trace_function(function, *args))
    arrays = (*constants, *jax.tree.leaves(_unwrap_readers(args)))
    tables = [table for table in arrays if np.size(table) >= _MIN_TABLE_SIZE]
    return zlib.crc32(repr(sorted({_compute_checksum(table) for table in tables})).encode())


def compute_fingerprint(
    learner: Learner,
    optimizer: optax.GradientTransformation,
    metric: Loss | None,
    initial_state: TrainState,
    samplers: Sequence[Sampler],
    transductive: bool = False,
) -> JsonObject:
    """Returns the `data` of a supervised run.json.

    Args:
        samplers: the replicated training and test samplers, and the validation sampler if any.
    """

    def sample_tasks(samplers: Sequence[Sampler]) -> PyTree:
        return [sample(jax.random.key(0)) for sample in samplers]

    def train_and_test(train_state: TrainState, samplers: Sequence[Sampler]) -> PyTree:
        key, model = train_state.key, (train_state.params, train_state.state)
        tasks = [sample(key) for sample in samplers]
        (support, query), loss = tasks[1], metric or learner.loss

        def compute_outputs(adapted: PyTree) -> PyTree:
            if transductive and learner.transduce:
                return learner.transduce(adapted, query.inputs, query.mask)
            return learner.predict(adapted, query.inputs)

        adapted = learner.adapt(*model, key, support)
        outputs = compute_outputs(adapted)
        return (
            tasks,
            learner.init(key, tasks[0]),
            outer_loop.update_state(
                optimizer,
                train_state,
                lambda point: outer_loop.compute_task_gradient(learner, point, point.key, tasks[0]),
            ),
            learner.predict(adapted, query.inputs),
            learner.trace and learner.trace(*model, key, support, compute_outputs),
            outputs,
            loss and compute_metrics(learner, metric, adapted, outputs, query),
        )

    return {
        "crc32": _compute_checksum(samplers[:2]),
        "table_crc32": compute_table_checksum(sample_tasks, samplers),
        **describe_program(
            compute_program_digest(train_and_test, initial_state, samplers), initial_state
        ),
        "task_shapes": encode_task_shapes(jax.eval_shape(sample_tasks, samplers)[0]),
    }


def _get_main_metric(metrics: JsonObject) -> float:
    return float(np.nan if (value := metrics.get("loss", metrics.get("return"))) is None else value)


def compute_probe(run_single_step: StepFn, initial_state: TrainState) -> list[list[float]]:
    """Returns, at several values of the step counters, the loss and its change under one update.

    These numbers identify the training where digests cannot be compared.
    """

    def set_counters(train_state: TrainState, step: int) -> TrainState:
        def set_counter(leaf: jax.Array) -> jax.Array:
            is_counter = leaf.shape == () and leaf.dtype == np.int32
            return jax.device_put(np.int32(step), leaf.sharding) if is_counter else leaf

        counters = jax.tree.map(set_counter, (train_state.step, train_state.opt_state))
        return train_state._replace(step=counters[0], opt_state=counters[1])

    probe = []
    for step in _PROBED_STEPS:
        train_state, values = initial_state, []
        for _ in range(2):  # Equal counters give equal tasks.
            train_state, metrics = run_single_step(set_counters(train_state, step))
            values.append(_get_main_metric(metrics))
        probe.append([values[0], values[1] - values[0]])
    return probe


def is_same_probe(stored_probe: list[list[float | None]], probe: list[list[float | None]]) -> bool:
    """Returns whether two results of `compute_probe` are equal up to rounding."""
    expected, actual = np.array(stored_probe, float), np.array(probe, float)
    tolerance = _PROBE_METRIC_TOLERANCE * np.nan_to_num(abs(expected[:, :1]))
    return bool(
        np.isclose(actual, expected, _PROBE_RELATIVE_TOLERANCE, tolerance, equal_nan=True).all()
    )


def is_same_record(stored_record: JsonObject, metrics: JsonObject) -> bool:
    """Returns whether `metrics` repeat the loss of a log line, up to rounding."""
    expected, actual = _get_main_metric(stored_record), _get_main_metric(metrics)
    return bool(np.isclose(actual, expected, _PROBE_RELATIVE_TOLERANCE, equal_nan=True))
