"""Runs one contender in a subprocess, which answers each line on stdin with a line of JSON.

A contender is one implementation of a workload. Each `*_contender` module defines a class
`Contender(name, workload, reference_path)`, whose `run_workload()` executes `repeat_count` units
of the workload and blocks until they finish.
"""

import contextlib
import importlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from benchmarks.bilevel.workloads import BILEVEL_WORKLOADS
from benchmarks.workloads import SCALING_WORKLOADS, WORKLOADS

# Keyed by the first word of a contender's name. Any other name selects "torch".
_MODULE_PREFIXES = {"metajax": "metajax", "adapt": "linen", "arithmetic": "arithmetic"}
# The previous contender's threads busy-wait briefly, which would slow the next measurement.
_REQUEST_DELAY_SECONDS = 0.03
# A GPU run can take milliseconds, so it is repeated to amortise the switch between processes.
_MIN_GPU_TIMING_SECONDS = 0.2

type Measurements = dict[str, float]
type SendRequest = Callable[[str], Measurements]


class _TimedContender(Protocol):
    @property
    def repeat_count(self) -> float: ...

    def run_workload(self) -> None: ...


class WorkerError(RuntimeError):
    """A worker process exited before it replied."""


def start_worker(
    stack: contextlib.ExitStack,
    python_executable: str,
    contender_name: str,
    workload_name: str,
    reference_path: str = "",
    device: str = "cpu",
    precision: str = "float32",
) -> SendRequest:
    """Starts a worker that exits with `stack`, and returns a function that sends it a request."""
    command = [python_executable, "-W", "ignore", "-m", "benchmarks.worker"]
    command += [contender_name, workload_name, reference_path, device, precision]
    process = stack.enter_context(
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
    )

    def send_request(request: str) -> Measurements:
        assert process.stdin
        assert process.stdout
        time.sleep(_REQUEST_DELAY_SECONDS)
        process.stdin.write(request + "\n")
        if response := process.stdout.readline():
            return json.loads(response)
        exit_code = process.wait()
        cause = "a timeout" if exit_code == -signal.SIGALRM else f"exit code {exit_code}"
        raise WorkerError(
            f"Expected a response to {request!r} from contender {contender_name!r} "
            f"on workload {workload_name!r}; got {cause}."
        )

    return send_request


def _configure_jax(device: str, precision: str) -> None:
    os.environ["JAX_PLATFORMS"] = "cuda" if device == "gpu" else "cpu"
    if device == "gpu":
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share GPU memory.
        # On a GPU, JAX's default is TF32.
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "default" if precision == "tf32" else "highest"


def _time_run(contender: _TimedContender, min_seconds: float) -> Measurements:
    """Returns the mean duration of as many runs as take `min_seconds`, and at least one."""
    start_time, run_count = time.perf_counter(), 0
    while not run_count or time.perf_counter() - start_time < min_seconds:
        contender.run_workload()
        run_count += 1
    seconds = (time.perf_counter() - start_time) / run_count
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "seconds": seconds,
        "seconds_per_unit": seconds / contender.repeat_count,
        "peak_mib": max_rss / (2**20 if sys.platform == "darwin" else 2**10),
    }


def _create_contender(
    contender_name: str, workload_name: str, reference_path: Path, device: str, precision: str
) -> Any:
    model_name, _, inner_steps = workload_name.partition(":")
    if model_name in BILEVEL_WORKLOADS:
        framework = "jax" if contender_name.startswith("metajax") else "torch"
        module = importlib.import_module(f"benchmarks.bilevel.{framework}_contender")
        bilevel_workload = BILEVEL_WORKLOADS[model_name]._replace(inner_steps=int(inner_steps))
        return module.Contender(contender_name, bilevel_workload, reference_path)
    workload = (WORKLOADS | SCALING_WORKLOADS)[workload_name]
    workload = workload._replace(device=device, precision=precision)
    module_prefix = _MODULE_PREFIXES.get(re.split(r"\W", contender_name)[0], "torch")
    module_suffix = "rl_contender" if workload.algo == "trpo" else "contender"
    module = importlib.import_module(f"benchmarks.{module_prefix}_{module_suffix}")
    return module.Contender(contender_name, workload, reference_path)


def serve_requests(
    contender_name: str, workload_name: str, reference_path: str, device: str, precision: str
) -> None:
    """Serves "write_reference", "compile TIMEOUT_SECONDS", "run", "check" and "memory"."""
    _configure_jax(device, precision)
    contender = _create_contender(
        contender_name, workload_name, Path(reference_path), device, precision
    )
    for request in sys.stdin:
        match request.split():
            case ["write_reference"]:
                contender.write_reference()
                response = {}
            case ["compile", timeout_seconds]:
                start_time = time.perf_counter()
                signal.alarm(int(timeout_seconds))  # SIGALRM terminates this process.
                contender.compile_step()
                signal.alarm(0)
                response = {"seconds": time.perf_counter() - start_time}
            case ["run"]:
                response = _time_run(contender, _MIN_GPU_TIMING_SECONDS if device == "gpu" else 0)
            case ["check"]:
                response = {"error": contender.compute_relative_error()}
            case ["memory"]:
                response = {"mib": contender.measure_bytes() / 2**20}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
