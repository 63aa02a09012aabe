"""What every experiment command shares: flags made from options, processes, and running a job."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import psutil
from absl import app, flags

from metajax.cli import process
from metajax.registry.options import Options, Values
from metajax.runs import model_io, processes, schema
from metajax.runs.job import Job
from metajax.runs.resumable_loop import Monitoring, TrainingInterrupted
from metajax.runs.run_directory import RESULT_FILE, RunDirectory
from metajax.runs.runner import run_job
from metajax.types import InputError, JsonObject

FLAGS = flags.FLAGS
_FLAG_DEFINERS: dict[type, Callable[..., flags.FlagHolder]] = {
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
    str: flags.DEFINE_string,
}


class Invocation(NamedTuple):
    """The arguments of one command.

    Attributes:
        values: the options that the user set explicitly.
        data_dir, run_dir, from_run, warm_start, save_seconds, tensorboard: the flags of these
            names.
    """

    values: Values
    data_dir: str | None = None
    run_dir: str | None = None
    from_run: str | None = None
    warm_start: str | None = None
    save_seconds: float = Monitoring().save_seconds
    tensorboard: bool = False


def _define_flags(
    config_class: type[Options], flag_help: Mapping[str, str], reads_files: bool
) -> None:
    # absl's --help lists the main module's flags, and --helpfull all others.
    main_module, types, specs = sys.argv[0], config_class.get_types(), config_class.get_specs()
    for name, help_text in flag_help.items():
        module_name = __name__ if specs[name].is_advanced else main_module
        _FLAG_DEFINERS[types[name]](name, None, help_text, module_name=module_name)
    path_help = {
        "data_dir": "The data directory; by default, $METAJAX_DATA.",
        "run_dir": "The directory to write or resume; by default, a new one in runs/.",
        "from_run": "Test this trained run instead of training.",
        "warm_start": "Start from this trained run's network, in place of pre-training.",
    }
    is_defined = {"data_dir": reads_files, "warm_start": "pretrain_steps" in flag_help}
    for name, help_text in path_help.items():
        if is_defined.get(name, True):
            flags.DEFINE_string(name, None, help_text, module_name=main_module)
    flags.DEFINE_float(
        "save_seconds", Monitoring().save_seconds, "The checkpoint interval.", lower_bound=0
    )
    flags.DEFINE_bool("tensorboard", False, "Log for TensorBoard too: metajax[tensorboard].")
    flags.DEFINE_bool("distributed", False, "Join the other hosts of a TPU pod or SLURM job.")
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, to join other hosts.")
    flags.DEFINE_integer("num_processes", None, "With --coordinator: the number of processes.")
    flags.DEFINE_integer("process_id", None, "With --coordinator: this process's index, from 0.")


def _initialize_processes() -> None:
    if FLAGS.coordinator and None in (FLAGS.num_processes, FLAGS.process_id):
        raise InputError(
            "--coordinator requires --num_processes and --process_id; "
            f"got {FLAGS.num_processes} and {FLAGS.process_id}."
        )
    if FLAGS.coordinator or FLAGS.distributed:
        # JAX's default is every interface, and an argument would override its variable.
        bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or FLAGS.coordinator
        jax.distributed.initialize(
            FLAGS.coordinator,
            FLAGS.num_processes,
            FLAGS.process_id,
            cluster_detection_method="deactivate" if FLAGS.coordinator else None,
            coordinator_bind_address=bind_address,
            heartbeat_timeout_seconds=60,
        )


def launch_command(
    main: Callable[[Invocation], None],
    config_class: type[Options],
    flag_help: Mapping[str, str],
    *,
    reads_files: bool = False,
    cpu_device_count: int | None = None,
) -> None:
    """Defines and parses the flags, configures the process, and calls `main`.

    Args:
        flag_help: the help text of each option of `config_class` that is a flag of this command.
        reads_files: the command has `--data_dir`.
        cpu_device_count: by default, one for each core.
    """
    _define_flags(config_class, flag_help, reads_files)

    def run_main(argv: list[str]) -> None:
        with process.configure_command(cpu_device_count):
            if argv[1:]:
                raise InputError(f"Expected flags of the form --name=value; got {argv[1]!r}.")
            _initialize_processes()
            values = {name: FLAGS[name].value for name in flag_help}
            invocation = Invocation(
                {name: value for name, value in values.items() if value is not None},
                data_dir=getattr(FLAGS, "data_dir", None),
                run_dir=FLAGS.run_dir,
                from_run=FLAGS.from_run,
                warm_start=getattr(FLAGS, "warm_start", None),
                save_seconds=FLAGS.save_seconds,
                tensorboard=FLAGS.tensorboard,
            )
            try:
                main(invocation)
            except TrainingInterrupted as interrupt:
                message = f"{interrupt} The same command with this --run_dir resumes the run."
                process.exit_with_message(message, 128 + interrupt.signal_number)

    app.run(run_main)


def print_on_primary_process(message: str) -> None:
    """Prints `message` once, however many processes the job has."""
    if processes.is_primary():
        print(message, flush=True)


def read_trained_run(invocation: Invocation, experiment: str) -> model_io.StoredRun | None:
    """Reads the run that `--from_run` names, if any. It must be a run of `experiment`."""
    if not invocation.from_run:
        return None
    if invocation.warm_start:
        raise InputError("--from_run tests without training, so it allows no --warm_start.")
    stored_run = model_io.read_stored_run(invocation.from_run)
    if (stored_experiment := stored_run.metadata["experiment"]) != experiment:
        raise InputError(
            f"Expected a run of experiments.{experiment} as --from_run; according to "
            f"{stored_run.path}, {invocation.from_run} is a run of experiments.{stored_experiment}."
        )
    return stored_run


@contextlib.contextmanager
def _open_tensorboard(run_directory: RunDirectory) -> Iterator[Callable[[JsonObject], None]]:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard requires the extra metajax[tensorboard].") from error
    with contextlib.ExitStack() as stack:
        writers: list[SummaryWriter] = []

        def write_record(record: JsonObject) -> None:
            if not writers:  # Opened late, because the runner claims only an empty directory.
                writer = SummaryWriter(str(run_directory.path / "tensorboard"))
                writers.append(stack.enter_context(writer))
            for name in record.keys() - {"step"}:
                writers[0].add_scalar(name, record[name], record["step"])

        yield write_record


def execute_job(invocation: Invocation, job: Job, title: str) -> None:
    """Runs `job` in the directory that the flags name, and prints its result."""
    metadata = job.metadata
    if invocation.run_dir or not processes.is_primary():
        run_directory = RunDirectory(invocation.run_dir or "")
    else:
        run_directory = RunDirectory.create_unique(
            f"{metadata.experiment}-{metadata.config['algo']}"
        )
    from_run = invocation.from_run and os.path.abspath(invocation.from_run)
    job = job._replace(metadata=metadata._replace(data=metadata.data | {"from_run": from_run}))
    if from_run:
        title += f", after {job.options.steps} outer steps"
    print_on_primary_process(f"{title}, in {run_directory.path}")
    tensorboard = _open_tensorboard(run_directory)
    with tensorboard if invocation.tensorboard else contextlib.nullcontext() as write_record:
        monitoring = Monitoring(invocation.save_seconds, write_record)
        start_time = psutil.Process().create_time()
        result = run_job(job, run_directory, monitoring, start_time=start_time).result
    if processes.is_primary():
        with schema.report_damage(run_directory.path / RESULT_FILE):
            schema.check_fields(result, {"summary": schema.STRING})
        print_on_primary_process(f"{title}: {result['summary']}")
