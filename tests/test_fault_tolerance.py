"""Runs that are killed or fill the disk, and runs on several devices and processes."""

import contextlib
import os
import random
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from metajax.runs import checkpoints
from metajax.runs.run_directory import RunDirectory
from metajax.training.loop import select_metrics
from tests.support import assert_trees_close, assert_trees_equal

pytestmark = pytest.mark.slow
KILL_COUNT = int(os.environ.get("METAJAX_KILLS", "2"))
IS_FULL_TRIAL = KILL_COUNT > 2
SMALL_RUN_FLAGS = ["--meta_batch=3", "--eval_episodes=4", "--val_episodes=4", "--validations=2"]
GLYPHS_COMMAND = ["experiments.glyphs", "--filters=8", "--steps_per_call=1", *SMALL_RUN_FLAGS]
COMMANDS = {
    "maml": GLYPHS_COMMAND,
    "reptile": [*GLYPHS_COMMAND, "--algo=reptile", "--inner_optimizer=adam", "--inner_lr=0.001"],
    "protonet": [*GLYPHS_COMMAND, "--algo=protonet"],
    "navigation": ["experiments.rl", "--hidden=8", "--rollouts=4", *SMALL_RUN_FLAGS],
}


@contextlib.contextmanager
def start_process(*args, **options):
    command, root = [sys.executable, "-m", *map(str, args)], Path(__file__).parent.parent
    with subprocess.Popen(command, cwd=root, stdout=subprocess.DEVNULL, **options) as job:
        try:
            yield job
        finally:
            job.kill()


def run_process(*args, **options):
    with start_process(*args, **options) as job:
        assert job.wait(300) == 0


def wait_for_lines(run, count, job):
    while len(run.read_records()) < count:
        assert job.poll() is None
        time.sleep(0.005)


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def make_device_options(devices):
    return {"env": {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices)}}


def assert_runs_equal(a, b):
    assert_trees_equal(
        checkpoints.restore_latest(a.checkpoint_directory),
        checkpoints.restore_latest(b.checkpoint_directory),
    )
    assert_trees_equal(
        *([(r["step"], select_metrics(r)) for r in run.read_records()] for run in (a, b))
    )


@pytest.mark.parametrize("name", COMMANDS if IS_FULL_TRIAL else ["reptile", "navigation"])
def test_killed_runs_end_bit_identical(tmp_path, name):
    job, rng, interrupted_save_count = (
        [*COMMANDS[name], f"--steps={6 * KILL_COUNT + 10}"],
        random.Random(0),
        0,
    )
    reference_run, killed_run = RunDirectory(tmp_path / "whole"), RunDirectory(tmp_path / "broken")
    run_process(*job, f"--run_dir={reference_run.path}")
    job.append(f"--run_dir={killed_run.path}")
    for _ in range(KILL_COUNT):
        line_count = len(killed_run.read_records()) + 2
        # It saves after every step, so most kills land inside a save.
        with start_process(*job, "--save_seconds=0") as process:
            wait_for_lines(killed_run, line_count, process)
            time.sleep(rng.uniform(0, 0.1))
        interrupted_save_count += any(
            not path.name.isdigit() for path in killed_run.checkpoint_directory.iterdir()
        )
    print(f"{name}: {interrupted_save_count} of {KILL_COUNT} kills left a partial checkpoint")
    assert killed_run.read_json("result.json") is None
    run_process(*job)
    assert_runs_equal(reference_run, killed_run)
    assert (
        reference_run.read_json("result.json")["summary"]
        == killed_run.read_json("result.json")["summary"]
    )


def test_full_disk_raises_error_and_keeps_last_checkpoint(tmp_path):
    tree = {"w": np.random.default_rng(0).random(10**5)}
    checkpoints.save_checkpoint(tmp_path, 1, tree)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))
    try:
        with pytest.raises(
            OSError, match=r"Could not write .*2: .* Earlier checkpoints are intact"
        ):
            checkpoints.save_checkpoint(tmp_path, 2, {"w": -tree["w"]})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_trees_equal(checkpoints.restore_latest(tmp_path), tree)
    checkpoints.save_checkpoint(tmp_path, 2, tree)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


def test_devices_and_processes_agree_on_every_meta_gradient(tmp_path):
    """The seven tasks need padding on four devices, and leave one of eight idle."""
    for devices in (1, 8):
        run_process("tests.meta_gradients", tmp_path / str(devices), **make_device_options(devices))
    address = find_free_address()
    with start_process(
        "tests.meta_gradients", tmp_path / "other", address, 1, **make_device_options(2)
    ) as other:
        run_process("tests.meta_gradients", tmp_path / "4", address, 0, **make_device_options(2))
        assert other.wait(60) == 0
    gradients_by_device_count = {
        count: dict(np.load(tmp_path / f"{count}.npz")) for count in (1, 4, 8)
    }
    for count, gradients in gradients_by_device_count.items():
        assert gradients.pop("devices") == count
        assert len(gradients) == 11
        assert_trees_close(gradients, gradients_by_device_count[1], 1e-4)


@pytest.mark.parametrize("killed_index", [0, 1] if IS_FULL_TRIAL else [1])
def test_peer_exits_after_process_failure_and_run_resumes(tmp_path, killed_index):
    """Each run has two devices, whose sum is exact in either order. Training amplifies rounding."""
    job = [*GLYPHS_COMMAND, "--steps=30", "--optimizer=sgd", "--save_seconds=0", "--tensorboard"]
    single_process_run, two_process_run = (
        RunDirectory(tmp_path / "one"),
        RunDirectory(tmp_path / "two"),
    )

    def start_process_pair(stack):
        cluster = [
            f"--run_dir={two_process_run.path}",
            f"--coordinator={find_free_address()}",
            "--num_processes=2",
        ]
        jobs = (
            start_process(*job, *cluster, f"--process_id={i}", **make_device_options(1))
            for i in (0, 1)
        )
        return [stack.enter_context(each) for each in jobs]

    with contextlib.ExitStack() as stack:
        jobs = start_process_pair(stack)
        wait_for_lines(two_process_run, 4, jobs[0])
        jobs[killed_index].kill()
        start = time.monotonic()
        assert jobs[1 - killed_index].wait(120) != 0
        print(f"The remaining process exited after {time.monotonic() - start:.0f} s")
    assert two_process_run.read_json("result.json") is None
    if killed_index:
        with contextlib.ExitStack() as stack:
            assert [each.wait(300) for each in start_process_pair(stack)] == [0, 0]
    else:  # On another number of processes.
        run_process(*job, f"--run_dir={two_process_run.path}", **make_device_options(2))
    run_process(*job, f"--run_dir={single_process_run.path}", **make_device_options(2))
    assert_runs_equal(single_process_run, two_process_run)
    assert len(list(two_process_run.path.glob("tensorboard/events*"))) == 2  # One for each start.
