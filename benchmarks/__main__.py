"""Times metajax and its PyTorch peers in interleaved rounds, and checks that their results agree.

pip install torch==2.16.0 torchopt higher
python -m benchmarks --workloads=omniglot-5
python -m benchmarks --device=gpu
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from absl import app, flags

from benchmarks.worker import Measurements, SendRequest, WorkerError, start_worker
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS

_WORKLOAD_NAMES = flags.DEFINE_list(
    "workloads", None, "Workloads to time; by default, all that --device supports."
)
_DEVICE = flags.DEFINE_enum("device", "cpu", ["cpu", "gpu"], "The device of every contender.")
_ALLOW_TF32 = flags.DEFINE_bool("tf32", True, "On a GPU, allow TF32 products in every contender.")
_SKIPPED_NAMES = flags.DEFINE_list("skip", [], "Peers to skip; torch.compile takes minutes.")
_COMPILE_TIMEOUT = flags.DEFINE_integer(
    "compile_timeout", 0, "Compilation timeout of a GPU peer, in seconds; 0 disables it."
)
_EXTRA_EXECUTABLES = flags.DEFINE_multi_string(
    "also", [], "An additional Python executable, to time metajax with its JAX version."
)
_TIME_BFLOAT16 = flags.DEFINE_bool(
    "bfloat16", False, "Also time metajax with bfloat16 convolutions."
)
_ROUND_COUNT = flags.DEFINE_integer(
    "rounds", 7, "Timed runs per contender; the median is reported."
)
_OUTPUT_PATH = flags.DEFINE_string("output", None, "A JSON file to merge the results into.")

# Rounding errors change a few ReLU masks and max-pool indices, and inner steps amplify that.
_RELATIVE_TOLERANCE = 0.05
_DEVICE_LOCK = threading.Lock()

type ResultsByContender = dict[str, Measurements]


class _RunningContender(NamedTuple):
    send_request: SendRequest
    warmup_measurements: Measurements


def _get_jax_version(python_executable: str) -> str:
    script = "import importlib.metadata; print(importlib.metadata.version('jax'))"
    return subprocess.check_output([python_executable, "-c", script], text=True).strip()


def _list_jax_contenders(workload_name: str) -> dict[str, str]:
    """Returns the Python executable of each JAX contender, by contender name."""
    workload, on_cpu = WORKLOADS[workload_name], _DEVICE.value == "cpu"
    names = ["arithmetic"] if on_cpu and workload.algo != "trpo" else []
    if _TIME_BFLOAT16.value and workload.has_images:
        names.append("metajax, bfloat16")
    if on_cpu and workload_name == "omniglot-5":
        linen_names = ("adapt+linen.Conv", "adapt+metajax.Conv")
        names += [name for name in linen_names if name not in _SKIPPED_NAMES.value]
    return dict.fromkeys(names, sys.executable) | {
        f"metajax, JAX {_get_jax_version(executable)}": executable
        for executable in (*_EXTRA_EXECUTABLES.value, sys.executable)
    }


def _select_peers(workload_name: str) -> list[str]:
    """Returns the names of the PyTorch contenders that --device and --skip select."""
    workload = WORKLOADS[workload_name]
    # Channels-last is faster in oneDNN and cuDNN. vmap does not support it, so these peers loop.
    looping_peers = ("torch", "torch.compile") if workload.has_images else ()
    peers = [*workload.list_peers(), *(f"{peer}+channels_last" for peer in looping_peers)]
    if _DEVICE.value == "gpu":
        peers = ["torch", "torch.func", *(f"{peer}+cuda_graph" for peer in peers)]
    return [
        peer for peer in peers if {peer, peer.partition("+")[0]}.isdisjoint(_SKIPPED_NAMES.value)
    ]


def _start_contenders(
    stack: contextlib.ExitStack, workload_name: str
) -> dict[str, _RunningContender]:
    """Starts and warms up each contender, and compares its first result with the reference."""
    reference_path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "reference.npz"))
    # For either --device, the reference is metajax's result in float32 on the CPU.
    with contextlib.ExitStack() as reference_stack:
        send_request = start_worker(
            reference_stack, sys.executable, "metajax", workload_name, reference_path
        )
        send_request("write_reference")
    peers, on_gpu = _select_peers(workload_name), _DEVICE.value == "gpu"
    executables = _list_jax_contenders(workload_name) | dict.fromkeys(peers, sys.executable)
    precision = "tf32" if on_gpu and _ALLOW_TF32.value else "float32"

    def start_contender(name: str) -> _RunningContender | None:
        send_request = start_worker(
            stack, executables[name], name, workload_name, reference_path, _DEVICE.value, precision
        )
        compile_seconds: float = 0
        try:
            if on_gpu and name in peers:
                compile_seconds = send_request(f"compile {_COMPILE_TIMEOUT.value}")["seconds"]
            with _DEVICE_LOCK:  # The first run autotunes, so it needs exclusive use of the device.
                first_run, second_run = send_request("run"), send_request("run")
        except WorkerError as error:
            if name not in peers:
                raise
            print(f"{error} Skipping this contender.", flush=True)
            return None
        compile_seconds += max(0, first_run["seconds"] - second_run["seconds"])
        measurements = {"compile_s": compile_seconds, "peak_mib": second_run["peak_mib"]}
        if name in peers or (name.startswith("metajax, JAX") and on_gpu):
            with _DEVICE_LOCK:  # metajax's check would disturb another contender's autotuning.
                measurements |= send_request("check")
        return _RunningContender(send_request, measurements)

    with ThreadPoolExecutor(len(executables) if on_gpu else 1) as pool:
        contenders = zip(executables, pool.map(start_contender, executables), strict=True)
        return {name: contender for name, contender in contenders if contender}


def _time_contenders(
    workload_name: str, contenders: dict[str, _RunningContender]
) -> ResultsByContender:
    """Returns each contender's warm-up measurements, median time and speedup over the best peer."""
    durations: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUND_COUNT.value):
        for name, contender in contenders.items():
            durations[name].append(contender.send_request("run")["seconds_per_unit"])
    median_ms = {name: 1000 * statistics.median(seconds) for name, seconds in durations.items()}
    peer_ms = [median_ms[name] for name in _select_peers(workload_name) if name in median_ms]
    return {
        name: contenders[name].warmup_measurements
        | {"ms": ms, "speedup": min(peer_ms, default=ms) / ms}
        for name, ms in median_ms.items()
    }


def _print_results(workload_name: str, results: ResultsByContender) -> None:
    print(f"\n{workload_name:42}        ms  x best peer  compile s  peak MiB    error")
    for name, result in results.items():
        error = f"{result['error']:.1e}" if result.get("error") else ""
        print(
            f"  {name:40}{result['ms']:10.2f}{result['speedup']:13.2f}"
            f"{result['compile_s']:11.1f}{result['peak_mib']:10.0f}{error:>9}",
            flush=True,
        )


def _check_and_save_results(workload_name: str, results: ResultsByContender) -> None:
    for name, result in results.items():
        if not (error := result.get("error", 0)) < _RELATIVE_TOLERANCE:  # NaN fails too.
            sys.exit(
                f"Expected a relative error below {_RELATIVE_TOLERANCE} for contender {name!r} "
                f"on workload {workload_name!r}; got {error}."
            )
    if _OUTPUT_PATH.value:
        output_path = Path(_OUTPUT_PATH.value)
        stored_results = json.loads(output_path.read_text()) if output_path.exists() else {}
        output_path.write_text(
            json.dumps({**stored_results, workload_name: results}, indent=1) + "\n"
        )


def main(argv: list[str]) -> None:
    """Prints a table of measurements for each workload."""
    on_gpu = _DEVICE.value == "gpu"
    supported_names = list(GPU_WORKLOADS if on_gpu else WORKLOADS)
    workload_names = _WORKLOAD_NAMES.value or supported_names
    if unknown_names := [name for name in workload_names if name not in supported_names]:
        raise app.UsageError(
            f"Expected --workloads among {supported_names} with --device={_DEVICE.value}; "
            f"got {unknown_names}."
        )
    # A GPU is idle while the host compiles, so all GPU workloads start concurrently.
    for group in [workload_names] if on_gpu else [[name] for name in workload_names]:
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(group)) as pool:
            contenders = list(pool.map(_start_contenders, [stack] * len(group), group))
            results = dict(zip(group, map(_time_contenders, group, contenders), strict=True))
        for name in group:
            _print_results(name, results[name])
        for name in group:
            _check_and_save_results(name, results[name])


if __name__ == "__main__":
    app.run(main)
