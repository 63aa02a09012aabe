"""Configures a command's process: JAX's devices and cache, and one-line errors."""

import contextlib
import ctypes
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from typing import NoReturn

import jax

from metajax import parallel
from metajax.cli.compilation_cache import use_compilation_cache
from metajax.training.loop import DivergedError
from metajax.types import InputError

_M_ARENA_MAX = -8  # From glibc's malloc.h.


def configure_cpu_devices(cpu_device_count: int | None = None) -> None:
    """Creates a CPU device per core, which is faster than XLA's threading, unless one is set."""
    # LAPACK's own threads would spin on the cores that the devices need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        # XLA's aligned scratch buffers fragment each arena, and the default is eight per core.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(2, parallel.get_cpu_count()))
    if jax.__version_info__ >= (0, 10):
        # By default, XLA aborts when one device waits 40 seconds for another's large task.
        timeout_flag = "--xla_cpu_collective_call_terminate_timeout_seconds=3600"
        os.environ["XLA_FLAGS"] = f"{timeout_flag} {os.environ.get('XLA_FLAGS', '')}"
    has_device_flag = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not has_device_flag:
        jax.config.update("jax_num_cpu_devices", cpu_device_count or parallel.get_cpu_count())


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Drops the errors of the writes that Orbax abandons after a checkpoint's first failure."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def exit_with_message(message: str, exit_code: int) -> NoReturn:
    """Prints `message` to standard error, and exits."""
    print(message, file=sys.stderr)
    sys.exit(exit_code)


@contextlib.contextmanager
def configure_command(cpu_device_count: int | None = None) -> Iterator[None]:
    """Configures JAX, and reports errors in the input or the environment as one line."""
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("absl").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="PIL")  # They are about metadata, and name no file.
    sys.unraisablehook = _report_unraisable
    try:
        configure_cpu_devices(cpu_device_count)
        with use_compilation_cache():
            yield
    except BrokenPipeError:  # As under `| head`. Flushing at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, DivergedError, OSError) as error:
        exit_with_message(f"Error: {error}", 1)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        exit_with_message(f"Error: out of memory; use smaller tasks or a lower --chunk. {error}", 1)
    except KeyboardInterrupt:
        exit_with_message("Stopped.", 130)
