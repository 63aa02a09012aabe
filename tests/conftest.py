import functools
import os
import signal
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 3)  # Common meta-batch sizes then need padding.
jax.config.update("jax_numpy_rank_promotion", "raise")
# Compilation, not execution, dominates the test time.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.
# A shell's background job inherits an ignored SIGINT, which some tests raise.
signal.signal(signal.SIGINT, signal.default_int_handler)

REAL_DATA_DIRECTORY = os.environ.get("METAJAX_DATA")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skipped_in_ci((yield))


def fail_skipped_in_ci(report):
    """Reports a skip as a failure under `.ci/run`, because it can hide a broken dependency."""
    if report.skipped and os.environ.get("METAJAX_FAIL_ON_SKIP"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """Unsets the user's data directory, and gives each test an empty cache directory."""
    monkeypatch.delenv("METAJAX_DATA", raising=False)
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def real_data_directory():
    if not REAL_DATA_DIRECTORY:
        pytest.skip("METAJAX_DATA is not set")
    return Path(REAL_DATA_DIRECTORY).absolute()


@pytest.fixture
def float64():
    was_enabled = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", was_enabled)


@pytest.fixture
def run_experiment(tmp_path):
    from tests.commands import run_in_process  # Imported after the configuration above.

    return functools.partial(run_in_process, tmp_path)


@pytest.fixture
def allow_rank_promotion():
    """Allows rank promotion, which the frameworks' own layers use."""
    with jax.numpy_rank_promotion("allow"):
        yield
