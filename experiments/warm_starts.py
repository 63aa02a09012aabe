"""The two sources of a command's initial weights: its own pre-training, and `--warm_start`."""

from collections.abc import Callable
from typing import NamedTuple

from metajax.registry.catalog import DATASETS, NETWORKS
from metajax.registry.config import Config
from metajax.registry.datasets import ClassificationOptions
from metajax.registry.options import Values
from metajax.runs import checkpoints, model_io, warm_starts
from metajax.runs.run_directory import RESULT_FILE, RunDirectory
from metajax.types import InputError, JsonObject

_PRETRAINING_METHOD = "pretrain"
_AUGMENTATION_NAMES = {"crop", "flip", "jitter"}


class SourceRun(NamedTuple):
    """The run that `--warm_start` names.

    Attributes:
        metadata: its `experiment`, `config` and `data`.
        arrays: its network's weights and batch statistics.
        seconds: the wall time that it took, or `None` if it has no result.
    """

    metadata: JsonObject
    arrays: checkpoints.Arrays
    seconds: float | None


def read_source_run(path: str) -> SourceRun:
    """Reads a command's run directory or export."""
    stored_run = model_io.read_stored_run(path, allow_user_code=True)
    if stored_run.is_rl or stored_run.has_user_code:
        raise InputError(
            f"Expected a supervised command's run as --warm_start; {path} is a run of "
            f"{stored_run.metadata['experiment']!r}. In Python, call metajax.warm_start."
        )
    arrays = warm_starts.select_body_arrays(stored_run.select_kept_arrays(None))
    run_directory = RunDirectory(path)
    result = (run_directory.path.is_dir() and run_directory.read_json(RESULT_FILE)) or {}
    seconds = result.get("seconds") and result["seconds"] + result.get("warm_start_seconds", 0)
    return SourceRun(stored_run.metadata, arrays, seconds)


def inherit_values(source: SourceRun, values: Values) -> Values:
    """Returns `values` with the source's architecture, and its steps as `pretrain_steps`.

    Two networks can have weights of equal shapes, so the shapes alone do not detect a mismatch.
    """
    config = source.metadata["config"]
    inherited_values = {
        "network": config["network"],
        "filters": config["filters"],
        "pretrain_steps": config["pretrain_steps"] + config["steps"],
    }
    for name, inherited_value in inherited_values.items():
        if values.get(name, inherited_value) != inherited_value:
            raise InputError(
                f"--warm_start fixes {name} at {inherited_value!r}; got --{name}={values[name]}."
            )
    return {**values, **inherited_values}


def resolve_pretraining_config(
    dataset_name: str,
    config: Config,
    values: Values,
    has_val_classes: bool,
    resolve_config: Callable[[Values], Config],
) -> Config:
    """Returns the default settings of the pre-training baseline, for `config`'s network and data.

    Args:
        values: the explicit values, whose augmentation applies to pre-training too.
        resolve_config: applies the data set's presets.
    """
    input_names = DATASETS[dataset_name].options_class.get_types().keys() - {
        *ClassificationOptions.get_types(),
        *(_AUGMENTATION_NAMES - values.keys()),
    }
    network_names = NETWORKS[config.network].options_class.get_types().keys() - {"bn_momentum"}
    shared_names = {*input_names, *network_names, "network", "seed", "chunk"}
    return resolve_config(
        {
            **{name: getattr(config, name) for name in (*shared_names, "ways", "shots", "queries")},
            "algo": _PRETRAINING_METHOD,
            "steps": config.pretrain_steps,
            "eval_on": "val" if has_val_classes else config.eval_on,
            "eval_episodes": config.val_episodes,
        }
    )
