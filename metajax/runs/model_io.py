"""Reads a trained model from its run directory, and writes and reads single-file exports."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metajax.output_files import check_output_path
from metajax.registry.builders import build_learner
from metajax.registry.config import Config, override_trained_config, parse_stored_config
from metajax.registry.options import Value
from metajax.runs import checkpoints, model_archive, schema, user_models
from metajax.runs.job import Model
from metajax.runs.resumable_loop import should_use_best
from metajax.runs.run_directory import DIVERGED_FILE, METADATA_FILE, RunDirectory
from metajax.runs.task_shapes import UnknownContainerError, decode_task_shapes, encode_task_shapes
from metajax.training.serving import TrainedModel
from metajax.training.serving_inputs import get_example_type
from metajax.types import Batch, InputError, JsonObject, Learner, ModelState, Params, Sampler, Task


class StoredRun(NamedTuple):
    """A run's metadata, with the arrays of one checkpoint or export.

    Attributes:
        metadata: its `experiment`, `config` and `data`.
        arrays: the arrays by name.
        path: the file that holds `metadata`, for error messages.
    """

    metadata: JsonObject
    arrays: dict[str, np.ndarray]
    path: Path

    @property
    def is_rl(self) -> bool:
        """Whether the run is of meta-RL, and not supervised."""
        is_agent = self.has_user_code and bool(self.metadata["data"].get("is_rl"))
        return is_agent or self.metadata["experiment"] == schema.RL_EXPERIMENT

    @property
    def has_user_code(self) -> bool:
        """Whether the learner or agent is a user's own, which the settings cannot rebuild."""
        return self.metadata["experiment"] == schema.LIBRARY_EXPERIMENT

    def parse_config(self) -> Config:
        """Returns the validated settings of a supervised run."""
        with schema.report_damage(self.path):
            schema.check_data_keys(self.metadata)
            return parse_stored_config(self.metadata["config"], self.metadata["experiment"])

    def select_arrays(self, keep: str) -> dict[str, np.ndarray]:
        """Returns the arrays of the "last" or "best" model. An export has only one model."""
        prefix = ""
        if "best.score" in self.arrays:
            prefix = "best." if should_use_best(keep, self.arrays["best.score"]) else "train."
        elif keep != (exported_keep := self.metadata["config"].get("keep", "last")):
            raise InputError(f"{self.path} has only the {exported_keep} model; got {keep=}.")
        return {
            name.removeprefix(prefix): array
            for name, array in self.arrays.items()
            if name.startswith((f"{prefix}params", f"{prefix}state"))
        }

    def restore_model(self, keep: str, template: tuple[Params, ModelState]) -> Model:
        """Returns the "last" or "best" model, in the structure of `template`."""
        with schema.report_damage(self.path):
            model = checkpoints.fill_template(Model(*template), self.select_arrays(keep))
        return jax.tree.map(jnp.asarray, model)

    def select_kept_arrays(self, keep: Value | None) -> dict[str, np.ndarray]:
        """Returns the arrays of the model that `keep` names; by default, of the tested one."""
        if keep not in (None, "last", "best"):
            raise InputError(f"Expected 'last' or 'best' as keep; got {keep!r}.")
        return self.select_arrays(keep or self.metadata["config"].get("keep", "last"))

    @contextlib.contextmanager
    def report_mismatch(self, parameter_name: str) -> Iterator[None]:
        """Prefixes an `InputError` with the argument that does not match the stored arrays."""
        try:
            yield
        except InputError as error:
            raise InputError(f"`{parameter_name}` does not match {self.path}. {error}") from error


def _read_run_directory(run_directory: RunDirectory) -> StoredRun:
    metadata, metadata_path = run_directory.read_metadata(), run_directory.path / METADATA_FILE
    arrays = checkpoints.restore_latest(run_directory.checkpoint_directory)
    if arrays is None:
        raise InputError(f"{run_directory.path} has no checkpoint.")
    with schema.report_damage(metadata_path):
        schema.check_fields(metadata["config"], {"steps": schema.COUNT})
    metadata["config"]["steps"] = int(arrays["train.step"])
    if run_directory.read_json(DIVERGED_FILE):
        logging.warning(
            "%s diverged: its last model is that before the dropped steps.", run_directory.path
        )
    return StoredRun(metadata, arrays, metadata_path)


def read_stored_run(source: str | Path, *, allow_user_code: bool = False) -> StoredRun:
    """Reads a run directory or an export. The config's `steps` are those of the checkpoint."""
    run_directory = RunDirectory(source)
    if (path := run_directory.path).is_file():
        stored_run = StoredRun(*model_archive.read_archive(path), path)
    else:
        stored_run = _read_run_directory(run_directory)
    if stored_run.has_user_code:
        if not allow_user_code:
            kind = "rl.load(path, agent=...)" if stored_run.is_rl else "load(path, learner=...)"
            raise InputError(
                f"{stored_run.path} describes a model of your own, and holds none of its code. "
                f"Open it with metajax.{kind}."
            )
    elif not stored_run.is_rl:
        stored_run.metadata["config"] = stored_run.parse_config().get_values()
    return stored_run


def rebuild_model(stored_run: StoredRun, **overrides: Value) -> TrainedModel:
    """Builds a supervised run's learner with test-time `overrides`, and restores its model."""
    config = override_trained_config(stored_run.parse_config(), overrides)
    data = stored_run.metadata["data"]
    input_shape, class_count = tuple(data["input_shape"]), data["classes"]

    def init_model() -> tuple[Params, ModelState]:
        batch = Batch(jnp.zeros((1, *input_shape)), jnp.zeros(1, int if class_count else float))
        return learner.init(jax.random.key(0), Task(batch, batch))

    try:
        learner = build_learner(config, input_shape, class_count)
        template = jax.eval_shape(init_model)
    except (ValueError, TypeError, ArithmeticError, LookupError) as error:
        raise InputError(
            f"Cannot build the model that {stored_run.path} describes: "
            f"{schema.summarize_error(error)}"
        ) from error
    model = TrainedModel(learner, *stored_run.restore_model(config.keep, template), config)
    model._input_type = get_example_type(np.empty((0, *input_shape)))
    return model


def _restore_user_model(
    stored_run: StoredRun, learner: Learner, sampler: Sampler | Task | None, keep: Value | None
) -> TrainedModel:
    arrays, task = stored_run.select_kept_arrays(keep), None
    task_shapes = stored_run.metadata["data"].get("task_shapes")
    if sampler is not None:
        task = user_models.trace_task(sampler)
    elif isinstance(task_shapes, dict) and "inputs" in task_shapes:
        try:
            with schema.report_damage(stored_run.path):
                task = decode_task_shapes(task_shapes)
        except UnknownContainerError as error:
            raise InputError(
                f"The tasks of {stored_run.path} contain a {error}, which only your code can "
                "create. Pass the training sampler, or one Task, to metajax.load as `sampler`."
            ) from None
    with stored_run.report_mismatch("learner"):
        if task:
            weights = user_models.fill_model(user_models.trace_learner(learner, task), arrays)
        else:
            weights = user_models.restore_without_task(learner, arrays)
    model = TrainedModel(learner, *weights, SimpleNamespace(**stored_run.metadata["config"]))
    if task:
        model._input_type, model._target_type = map(get_example_type, task.support[:2])
    else:
        model._refuses_uint8 = True
        logging.warning(
            "%s does not record its inputs' dtype. If it was trained on uint8 inputs, pass its "
            "training sampler to metajax.load as `sampler`.",
            stored_run.path,
        )
    return model


def export(run_dir: str | Path, path: str | Path) -> None:
    """Writes the model that a run tested as one `.npz` archive, which `load` opens.

    Args:
        run_dir: the directory that a command or `experiment` wrote.
        path: the exact output path. The write is atomic, and replaces only an earlier export.

    Examples:
        >>> import subprocess, sys, metajax
        >>> flags = ["--steps=2", "--algo=pretrain", "--eval_episodes=2", "--run_dir=run"]
        >>> _ = subprocess.run([sys.executable, "-m", "experiments.sinusoid", *flags], check=True)
        >>> metajax.export("run", "model.npz")
        >>> metajax.load("model.npz").params["head"]["kernel"].shape
        (40, 1)
    """
    path = Path(path).expanduser()
    check_output_path(path, model_archive.is_archive)
    stored_run = read_stored_run(run_dir, allow_user_code=True)
    metadata = stored_run.metadata
    with schema.report_damage(stored_run.path):
        schema.check_fields(
            metadata["config"], {"keep": schema.STRING}, not stored_run.has_user_code
        )
    arrays = stored_run.select_kept_arrays(None)
    if not stored_run.is_rl and not stored_run.has_user_code:
        # Rebuilding refuses settings that do not match the arrays.
        config = rebuild_model(stored_run._replace(arrays=arrays)).config
        if config.capabilities.uses_global_labels and metadata["data"]["classes"]:
            # No task uses this head, which can be many times the size of the network.
            arrays["params.head.kernel"] = np.zeros_like(arrays["params.head.kernel"])
    model_archive.write_archive(path, metadata, arrays)


def save(
    path: str | Path, learner: Learner, params: Params, state: ModelState, sampler: Sampler | Task
) -> None:
    """Writes a model from `train` or a custom loop as one `.npz` archive, which holds no code.

    `load(path, learner=learner)` opens it. Of frozen pretrained parameters it holds only
    fingerprints, so that learner must have the same values.

    Args:
        path: the exact output path. The write is atomic, and replaces only an earlier export.
        learner: the learner whose `init` gives the structure of `params` and `state`.
        sampler: the training sampler, or one `Task`. Only its shapes and dtypes are stored.

    Examples:
        >>> import jax.numpy as jnp, metajax
        >>> learner = metajax.maml(metajax.lift(lambda w, x: w * x, jnp.zeros(())))
        >>> batch = metajax.Batch(jnp.ones(2), jnp.ones(2))
        >>> params, state = {"body": jnp.float32(3), "head": {}}, {"body": {}}
        >>> metajax.save("model.npz", learner, params, state, metajax.Task(batch, batch))
        >>> float(metajax.load("model.npz", learner=learner).params["body"])
        3.0
    """
    path = Path(path).expanduser()
    check_output_path(path, model_archive.is_archive)
    _check_learner(learner)
    task, arrays = user_models.trace_task(sampler), user_models.flatten_model(Model(params, state))
    try:  # The mismatch is reported while the weights are still in memory.
        user_models.match_arrays(user_models.trace_learner(learner, task), arrays)
    except InputError as error:
        raise InputError(f"`params` and `state` do not match `learner.init`. {error}") from error
    metadata = {
        "format": schema.FORMAT,
        "experiment": schema.LIBRARY_EXPERIMENT,
        "config": {"algo": "custom", "seed": None},
        "data": {"task_shapes": encode_task_shapes(task)},
    }
    model_archive.write_archive(path, metadata, arrays)


def _check_learner(learner: object) -> None:
    if not isinstance(learner, Learner):
        raise InputError(f"Expected a metajax.Learner as learner; got a {type(learner).__name__}.")


def load(
    run_dir: str | Path,
    *,
    learner: Learner | None = None,
    sampler: Sampler | Task | None = None,
    **changes: Value,
) -> TrainedModel:
    """Restores a supervised run's learner and model, without executing any stored code.

    Args:
        run_dir: a run directory, or a file from `export` or `save`.
        learner: the learner of a model from `experiment` or `save`. Its `init` must give the stored
            names and shapes; settings such as `eval_inner_steps` may differ.
        sampler: with `learner`, a sampler or one `Task` that overrides the stored input shapes.
        **changes: test-time settings, such as `ways=20`, `eval_inner_steps=10` or `keep="best"`.
            With `learner`, only `keep`.

    Returns:
        A `TrainedModel`, which unpacks as `(learner, params, state, config)`. `config` has every
        setting as an attribute.

    Examples:
        >>> import importlib.resources, metajax
        >>> path = importlib.resources.files("metajax") / "shipped/omniglot.npz"
        >>> learner, params, state, config = metajax.load(path, ways=7)
        >>> config.algo, config.ways, params["body"]["conv0"]["kernel"].shape
        ('protonet', 7, (3, 3, 1, 64))
    """
    stored_run = read_stored_run(run_dir, allow_user_code=learner is not None)
    if stored_run.is_rl:
        raise InputError(f"{run_dir} is an RL run: open it with metajax.rl.load.")
    if learner is None:
        if sampler is not None:
            raise InputError("`sampler` requires `learner`; got learner=None.")
        return rebuild_model(stored_run, **changes)
    _check_learner(learner)
    if names := sorted(changes.keys() - {"keep"}):
        raise InputError(
            f"With `learner`, only keep can change; got {names}. Set them in `learner`."
        )
    if sampler is None and not stored_run.has_user_code:
        data = stored_run.metadata["data"]
        target_dtype = "int32" if data["classes"] else "float32"
        shapes = {"inputs": [data["input_shape"], "float32"], "targets": [[], target_dtype]}
        sampler = decode_task_shapes(shapes)
    return _restore_user_model(stored_run, learner, sampler, changes.get("keep"))
