"""Measures peak memory and step time on image directories.

  python -m benchmarks.image_directory memory
  python -m benchmarks.image_directory speed --image_counts 5000 --image_size 32

It runs `experiments.images` on generated files in a temporary directory, and then deletes them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

_CLASS_COUNT = 50
_FILE_SIDE = 16  # Small files decode quickly; the cached inputs have the side of --image_size.
_MEMORY_FLAGS = ("--steps=10", "--eval_episodes=20", "--validations=1", "--val_episodes=10")
_SPEED_FLAGS = ("--steps=50", "--eval_episodes=2", "--validations=0")


def write_images(directory: Path, image_count: int) -> None:
    """Writes distinct JPEG files into `_CLASS_COUNT` class directories."""
    rng = np.random.default_rng(0)
    for index in range(image_count):
        path = directory / f"class_{index % _CLASS_COUNT}" / f"image_{index:07}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (_FILE_SIDE, _FILE_SIDE, 3), np.uint8)).save(path)


def run_command(root: Path, name: str, flags: list[str], **variables: str) -> tuple[float, float]:
    """Trains on `root/images` in `root/name`; returns the peak resident MiB and the seconds."""
    command = [sys.executable, "-m", "experiments.images", "--algo=protonet", *flags]
    command += [f"--data_dir={root / 'images'}", f"--run_dir={root / name}"]
    environment = os.environ | {"METAJAX_CACHE": str(root / "cache"), **variables}
    log_path, start_time = root / f"{name}.log", time.time()
    with log_path.open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"Expected exit code 0; got {process.returncode}:\n{log_path.read_text()[-2000:]}")
    return usage.ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    ), time.time() - start_time


def measure_memory(image_count: int, image_size: int) -> None:
    """Prints the peak memory with a cold and a warm cache."""
    with tempfile.TemporaryDirectory() as directory:
        write_images(Path(directory, "images"), image_count)
        for name in ("cold", "warm"):
            flags = [f"--image_size={image_size}", *_MEMORY_FLAGS]
            peak_mib, seconds = run_command(Path(directory), name, flags)
            print(
                f"{image_count} images ({image_count * image_size**2 * 3 / 2**20:.0f} MiB "
                f"decoded), {name} cache: peak {peak_mib:.0f} MiB, {seconds:.0f} s",
                flush=True,
            )


def measure_step_time(image_count: int, image_size: int) -> None:
    """Prints the median time of a step on the same images, in memory and on disk."""
    with tempfile.TemporaryDirectory() as directory:
        write_images(Path(directory, "images"), image_count)
        for name, limit_mb in {"in memory": "inf", "streamed": "0"}.items():
            flags = [f"--image_size={image_size}", *_SPEED_FLAGS]
            run_command(Path(directory), name, flags, METAJAX_IN_MEMORY_LIMIT_MB=limit_mb)
            lines = Path(directory, name, "metrics.jsonl").read_text().splitlines()
            seconds = statistics.median(json.loads(line)["seconds_per_step"] for line in lines)
            print(f"{name}: {1000 * seconds:.1f} ms per step", flush=True)


def main() -> None:
    """Runs the measurement that the arguments select."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=("memory", "speed"))
    parser.add_argument("--image_counts", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--image_size", type=int, default=64)
    arguments = parser.parse_args()
    measure = measure_memory if arguments.measurement == "memory" else measure_step_time
    for image_count in arguments.image_counts:
        measure(image_count, arguments.image_size)


if __name__ == "__main__":
    main()
