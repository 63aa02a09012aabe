"""The command of any data set in the registry: from flags to settings, data and a job."""

import functools

from experiments import classification, command, regression, warm_starts
from experiments.command import Invocation
from experiments.presets import Splits
from experiments.presets.catalog import PRESETS
from metajax.registry.builders import build_image_encoder
from metajax.registry.catalog import DATASETS
from metajax.registry.config import (
    Config,
    describe_flags,
    override_trained_config,
    parse_stored_config,
)
from metajax.registry.entries import ClassificationData, DataRequest, RegressionData
from metajax.registry.options import Values
from metajax.runs import model_io, processes, schema
from metajax.runs.job import Job
from metajax.runs.run_directory import METADATA_FILE, RunDirectory
from metajax.types import InputError

# The default of `pretrain_steps` depends on `steps`, which a resumed run can raise.
_RESUMED_NAMES = ("preprocessing", "pretrain_steps")


def _read_resumed_values(run_dir: str | None, dataset_name: str) -> Values:
    """Returns the values that the run in `run_dir` keeps when their defaults change."""
    run_directory, values = RunDirectory(run_dir or ""), dict.fromkeys(_RESUMED_NAMES, -1)
    metadata = run_dir and processes.is_primary() and run_directory.read_json(METADATA_FILE)
    if metadata and metadata["experiment"] == dataset_name:
        with schema.report_damage(run_directory.path / METADATA_FILE):
            config = parse_stored_config(metadata["config"], dataset_name)
        values = {name: getattr(config, name) for name in _RESUMED_NAMES}
    # Only process 0 can read the run directory.
    values = {name: processes.all_reduce_max(value) for name, value in values.items()}
    return {name: value for name, value in values.items() if value >= 0}


def resolve_config(
    dataset_name: str,
    values: Values,
    trained_run: model_io.StoredRun | None = None,
    splits: Splits | None = None,
) -> Config:
    """Returns the preset's settings, or those of `trained_run`, under the explicit `values`.

    Args:
        splits: the loaded classes, for a preset that fits its episodes to them.
    """
    if (preset_name := DATASETS[dataset_name].preset) not in PRESETS:
        raise InputError(
            f"Expected a preset among {', '.join(PRESETS)} for {dataset_name}; got {preset_name!r}."
        )
    resolve_preset = functools.partial(PRESETS[preset_name], dataset_name)
    if not trained_run:
        return resolve_preset(values, splits)
    config = trained_run.parse_config()
    if "shots" in values:  # Test queries follow the protocol for the new shots, as in a new run.
        protocol = {"algo": config.algo, "preset": config.preset, "tfds": config.tfds, **values}
        values = {"queries": resolve_preset(protocol, splits).queries, **values}
    return override_trained_config(config, values)


def _build_pretraining_job(
    dataset_name: str, config: Config, values: Values, data: ClassificationData
) -> Job:
    has_val_classes = len(data.splits["val"]) >= config.ways
    resolve_values = functools.partial(resolve_config, dataset_name, splits=data.splits)
    pretraining_config = warm_starts.resolve_pretraining_config(
        dataset_name, config, values, has_val_classes, resolve_values
    )
    return classification.build_job(dataset_name, pretraining_config, data)


def run_dataset(dataset_name: str, invocation: Invocation) -> None:
    """Loads a data set, builds its job, and runs it."""
    entry, values = DATASETS[dataset_name], invocation.values
    trained_run = command.read_trained_run(invocation, dataset_name)
    source_run = None
    if invocation.warm_start:
        source_run = warm_starts.read_source_run(invocation.warm_start)
        values = warm_starts.inherit_values(source_run, values)
    if not trained_run:
        values = {**_read_resumed_values(invocation.run_dir, dataset_name), **values}
    config = resolve_config(dataset_name, values, trained_run)
    config.check_used(invocation.values, dataset_name)
    request = DataRequest(
        data_directory=invocation.data_dir,
        evaluation_split=config.eval_on,
        trained_metadata=trained_run.metadata["data"] if trained_run else None,
        build_encoder=functools.partial(build_image_encoder, config),
        report=command.print_on_primary_process,
        warm_start_metadata=source_run.metadata["data"] if source_run else None,
    )
    data = entry.load(config.select_options(entry.options_class), request)
    if isinstance(data, RegressionData):
        resolve_baseline = functools.partial(resolve_config, dataset_name)
        job = regression.build_job(dataset_name, config, data, trained_run, resolve_baseline)
        task_size = f"{config.shots}-shot"
    else:
        request.check_evaluation_split(data.splits, config.split)
        config = resolve_config(dataset_name, values, trained_run, data.splits)
        warm_start: warm_starts.SourceRun | Job | None = source_run
        if config.pretrain_steps and not (trained_run or source_run):
            warm_start = _build_pretraining_job(dataset_name, config, values, data)
        job = classification.build_job(dataset_name, config, data, trained_run, warm_start)
        task_size = f"{config.ways}-way {config.shots}-shot"
    command.execute_job(invocation, job, f"{config.algo} on {data.title}, {task_size}")


def launch_dataset_command(dataset_name: str) -> None:
    """Runs the command of a data set on this process's arguments."""
    entry = DATASETS[dataset_name]
    command.launch_command(
        functools.partial(run_dataset, dataset_name),
        Config,
        describe_flags(dataset_name),
        reads_files=entry.reads_files,
        cpu_device_count=entry.cpu_device_count,
    )
