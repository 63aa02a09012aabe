"""Times `train` on ready host tasks against the sampler that drew them.

    python -m benchmarks.loaders [omniglot-5] [sinusoid]

Runs of the two alternate. A run's time is the wall time between its records after a warm-up, so it
covers reading, copying and transferring the tasks, and omits compilation.
"""

import argparse
import itertools
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import metajax
from benchmarks.metajax_contender import Contender
from benchmarks.workloads import WORKLOADS
from metajax.data.tasks.streams import TaskSource

_STEP_COUNTS = {"omniglot-5": 50, "sinusoid": 2000}
_WARMUP_STEP_COUNT = 10
_DISTINCT_TASK_COUNT = 3200  # More than a CPU's cache holds, for images.


def time_step(learner: metajax.Learner, source: TaskSource, name: str) -> float:
    """Returns the mean milliseconds per step of one `train` call, after the warm-up."""
    times, steps = {}, _STEP_COUNTS[name]
    metajax.train(
        learner,
        source,
        optax.adam(1e-3),
        steps=steps + _WARMUP_STEP_COUNT,  # The last call has nothing to prefetch, so is not timed.
        meta_batch=WORKLOADS[name].task_count,
        progress=False,
        callback=lambda record: times.update({record["step"]: time.perf_counter()}),
    )
    return 1000 * (times[steps] - times[_WARMUP_STEP_COUNT]) / (steps - _WARMUP_STEP_COUNT)


def compare_sources(name: str, round_count: int) -> None:
    """Prints the median times of a workload from both sources."""
    contender = Contender("metajax", WORKLOADS[name], Path())
    keys = jax.random.split(jax.random.key(0), _DISTINCT_TASK_COUNT)
    leaves, structure = jax.tree.flatten(jax.device_get(jax.jit(jax.vmap(contender.sampler))(keys)))
    tasks = [jax.tree.unflatten(structure, arrays) for arrays in zip(*leaves, strict=True)]
    sources = contender.sampler, itertools.cycle(tasks)
    times = np.array(
        [[time_step(contender.learner, x, name) for x in sources] for _ in range(round_count)]
    )
    sampler_time, host_time = np.median(times, 0)
    print(
        f"{name}: sampler {sampler_time:.3f} ms a step, host tasks {host_time:.3f} ms, ratio "
        f"{host_time / sampler_time:.2f} (by round: {np.round(times[:, 1] / times[:, 0], 2)})"
    )


def main() -> None:
    """Runs each workload in its own process, because they use different device counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=list(_STEP_COUNTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if len(arguments.workloads) == 1:
        compare_sources(arguments.workloads[0], arguments.rounds)
        return
    for name in arguments.workloads or _STEP_COUNTS:
        command = [sys.executable, "-m", "benchmarks.loaders", name, f"--rounds={arguments.rounds}"]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
