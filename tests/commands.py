"""Running the experiment commands, in this process or in a new one."""

import contextlib
import json
import signal
import subprocess
import sys

import jax
import pytest

from experiments.command import Invocation
from experiments.rl import run_rl
from experiments.supervised import run_dataset
from metajax.runs.run_directory import RunDirectory

TINY_RUN = {
    "steps": 4,
    "steps_per_call": 2,
    "meta_batch": 2,
    "filters": 4,
    "eval_episodes": 6,
    "validations": 2,
    "val_episodes": 3,
}


def run_in_process(
    root, experiment, run_dir="run", from_run=None, data_dir="", warm_start=None, **values
):
    """Runs an experiment with paths below `root`, and returns its result. `None` omits a flag."""
    values = {name: value for name, value in values.items() if value is not None}
    source_paths = (name and str(root / name) for name in (from_run, warm_start))
    invocation = Invocation(values, str(root / data_dir), str(root / run_dir), *source_paths)
    with jax.numpy_rank_promotion("allow"):
        run_rl(invocation) if experiment == "rl" else run_dataset(experiment, invocation)
    return json.loads((root / run_dir / "result.json").read_text())


@contextlib.contextmanager
def raise_sigterm_after_each_record():
    append = RunDirectory.append_record
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            RunDirectory,
            "append_record",
            lambda *args: append(*args) or signal.raise_signal(signal.SIGTERM),
        )
        yield


def run_module(*args, cwd):
    command = [sys.executable, "-m", *args]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
