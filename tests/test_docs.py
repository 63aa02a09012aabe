"""Tests that the manual's code samples run, and that its tables match the current presets."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report
from experiments.presets.rl import resolve_rl
from experiments.supervised import resolve_config

REPOSITORY_ROOT = Path(__file__).parent.parent
TEXT_BY_PAGE_NAME = {
    path.name: path.read_text("utf-8")
    for path in [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
}
PRESET_FLAG_NAMES = ("algo", "env", "preset", "seed", "ways", "shots")
# These settings do not affect the final parameters, so a result may override them.
VALIDATION_SETTING_NAMES = ("validations", "val_episodes", "val_shots")


def select_settings(config, names):
    return {name: config[name] for name in names if name in config}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page_name", [name for name, text in TEXT_BY_PAGE_NAME.items() if "```python" in text]
)
def test_code_samples_run_without_errors_or_nan(page_name, tmp_path):
    samples = re.findall(r"```python\n(.*?)```", TEXT_BY_PAGE_NAME[page_name], re.DOTALL)
    assert samples
    command = [sys.executable, "-c", "\n".join(samples)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert "nan" not in process.stdout


def test_tables_match_committed_results():
    for path, expected_text in report.render_pages().items():
        assert path.read_text("utf-8") == expected_text, (
            f"The tables in {path.name} differ from results/; run `python -m benchmarks.report`."
        )


def test_committed_results_match_current_presets():
    results = report.load_results()
    assert results
    for result in results:
        config = result["config"]
        experiment, values = result["experiment"], select_settings(config, PRESET_FLAG_NAMES)
        preset = resolve_rl(values) if experiment == "rl" else resolve_config(experiment, values)
        validation_settings = select_settings(config, VALIDATION_SETTING_NAMES)
        assert type(preset)(**config) == dataclasses.replace(preset, **validation_settings)
