"""Prints Markdown tables of one exact meta-gradient's time and memory, in metajax and PyTorch.

pip install torch==2.16.0 torchopt
python -m benchmarks.bilevel --models=transformer --baseline=EARLIER_SOURCE_DIRECTORY
"""

import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks.bilevel.workloads import BILEVEL_WORKLOADS
from benchmarks.worker import Measurements, SendRequest, WorkerError, start_worker

_PEERS = ["torch", "torch.func", "torch.compile", "torchopt"]
_RELATIVE_TOLERANCE = 1e-4  # Small inner steps make the second-order term small too.

_MODEL_NAMES = flags.DEFINE_list("models", list(BILEVEL_WORKLOADS), "The models to measure.")
_PEER_NAMES = flags.DEFINE_list("peers", _PEERS, "The PyTorch versions to time.")
_BASELINE = flags.DEFINE_string("baseline", None, "A directory with an earlier metajax package.")
_ROUND_COUNT = flags.DEFINE_integer("rounds", 7, "Timed runs per contender; 0 skips the timing.")
_STEP_COUNTS = flags.DEFINE_list(
    "memory_steps", ["3", "30", "300"], "Inner step counts at which metajax is only compiled."
)
_COMPILE_TIMEOUT = flags.DEFINE_integer(
    "compile_timeout", 0, "Seconds after which a compiling peer is skipped; 0 disables it."
)
_OUTPUT_PATH = flags.DEFINE_string("output", None, "A JSON file to merge the results into.")

type Results = dict[str, Measurements]


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _print_header(*titles: str) -> None:
    print()
    _print_row(*titles)
    _print_row(*["---"] * len(titles))


def _time_contenders(model_name: str) -> Results:
    """Runs the contenders in turns, after checking that each gives metajax's gradient."""
    workload_name = f"{model_name}:{BILEVEL_WORKLOADS[model_name].inner_steps}"
    baselines = {"earlier metajax": f"metajax@{_BASELINE.value}"} if _BASELINE.value else {}
    names = {"metajax": "metajax"} | baselines | {name: name for name in _PEER_NAMES.value}
    results: Results = {}
    workers: dict[str, SendRequest] = {}
    with contextlib.ExitStack() as stack:
        reference_path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "result.npz"))
        for label, name in names.items():
            send_request = start_worker(stack, sys.executable, name, workload_name, reference_path)
            try:
                timeout = _COMPILE_TIMEOUT.value if name in _PEERS else 0
                compile_seconds = send_request(f"compile {timeout}")["seconds"]
            except WorkerError as error:
                if name not in _PEERS:
                    raise
                print(f"{error} Skipping this contender.", file=sys.stderr)
                continue
            if name == "metajax":
                send_request("write_reference")
            results[label] = {"compile_s": compile_seconds} | send_request("check")
            if not results[label]["error"] < _RELATIVE_TOLERANCE:  # NaN fails too.
                sys.exit(
                    f"Expected a relative error below {_RELATIVE_TOLERANCE} for contender "
                    f"{label!r} on model {model_name!r}; got {results[label]['error']}."
                )
            workers[label] = send_request
        rounds = [
            {label: send_request("run")["seconds"] for label, send_request in workers.items()}
            for _ in range(_ROUND_COUNT.value)
        ]
        for label, send_request in workers.items():
            results[label]["ms"] = 1000 * statistics.median(seconds[label] for seconds in rounds)
            results[label] |= send_request("memory")
    return results


def _compile_loop(model_name: str, steps: str) -> Measurements:
    with contextlib.ExitStack() as stack:
        send_request = start_worker(stack, sys.executable, "metajax", f"{model_name}:{steps}")
        return {"compile_s": send_request("compile 0")["seconds"]} | send_request("memory")


def _save_results(model_name: str, results: Results) -> None:
    if _OUTPUT_PATH.value:
        path = Path(_OUTPUT_PATH.value)
        stored_results = json.loads(path.read_text()) if path.exists() else {}
        stored_results[model_name] = stored_results.get(model_name, {}) | results
        path.write_text(json.dumps(stored_results, indent=1) + "\n")


def main(argv: list[str]) -> None:
    """Prints the contenders' measurements, then metajax's memory for each step count."""
    for flag, choices in ((_MODEL_NAMES, list(BILEVEL_WORKLOADS)), (_PEER_NAMES, _PEERS)):
        if not set(flag.value) <= set(choices):
            raise app.UsageError(f"Expected --{flag.name} among {choices}; got {flag.value}.")
    if _BASELINE.value and not Path(_BASELINE.value, "metajax", "__init__.py").is_file():
        raise app.UsageError(f"Expected a metajax package in --baseline; got {_BASELINE.value!r}.")
    if _ROUND_COUNT.value:
        _print_header("Model", "Contender", "ms (ratio)", "MiB (ratio)", "Compile (s)", "Error")
        for model_name in _MODEL_NAMES.value:
            results = _time_contenders(model_name)
            _save_results(model_name, results)
            for label, result in results.items():
                cells = [
                    f"{result[key]:.0f} ({result[key] / results['metajax'][key]:.2f})"
                    for key in ("ms", "mib")
                ]
                cells += [f"{result['compile_s']:.0f}", f"{result['error']:.0e}"]
                _print_row(model_name, label, *cells)
    if _STEP_COUNTS.value:
        _print_header("Model", "Inner steps", "MiB", "Compile (s)")
        for model_name in _MODEL_NAMES.value:
            for steps in _STEP_COUNTS.value:
                result = _compile_loop(model_name, steps)
                _save_results(model_name, {f"metajax, {steps} steps": result})
                _print_row(model_name, steps, f"{result['mib']:.1f}", f"{result['compile_s']:.0f}")


if __name__ == "__main__":
    app.run(main)
