"""Options, and extending each registry by one file and one line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import experiments
import metajax
from metajax.registry.config import describe_flags, parse_stored_config
from metajax.registry.gradient_methods import GradientOptions
from metajax.registry.options import Options, merge_options, option
from metajax.runs import checkpoints
from tests.commands import run_module
from tests.support import assert_trees_equal

STORED_RUN = Path(__file__).parent / "stored/format-1"
# For each registry: the entry's name, and the source of its file.
EXTENSIONS = {
    "METHODS": (
        "penalized",
        """
import optax
from metajax.learners.maml import maml
from metajax.registry.entries import MethodEntry
from metajax.registry.gradient_methods import GradientOptions
from metajax.registry.options import option

class PenaltyOptions(GradientOptions):
    penalty: float = option(0.25, "The weight of the squared norm.")

def build(options, network, problem):
    learner = maml(network, **options.make_arguments(problem))

    def compute_objective(params, *args):
        loss, (state, metrics) = learner.objective(params, *args)
        loss += options.penalty * optax.tree.norm(params, squared=True)
        return loss, (state, metrics | {"penalty": options.penalty})

    return learner._replace(objective=compute_objective)

ENTRY = MethodEntry(PenaltyOptions, build, base_preset="maml")
""",
    ),
    "NETWORKS": (
        "deep",
        """
from metajax.model_wrappers import lift
from metajax.registry.entries import NetworkEntry
from metajax.registry.networks import WidthOptions
from metajax.registry.options import option

class DepthOptions(WidthOptions):
    filters: int = 6
    depth: int = option(2, "The number of layers.", minimum=1)

def build(options, input_shape):
    from metajax.models import MLP
    return lift(MLP([options.filters] * options.depth))

ENTRY = NetworkEntry(DepthOptions, build)
""",
    ),
    "DATASETS": (
        "noise",
        """
import numpy as np
from metajax.data.tasks.episodes import Classes
from metajax.registry.datasets import ImageOptions
from metajax.registry.entries import ClassificationData, DatasetEntry
from metajax.registry.options import option

class NoiseOptions(ImageOptions):
    side: int = option(8, "The side length of an image.")

def load(options, request):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 150, options.side, options.side, 3))
    splits = [Classes.from_arrays(x.astype(np.uint8), np.arange(150) % 5) for x in pixels]
    return ClassificationData("noise", dict(zip(("train", "val", "test"), splits)))

ENTRY = DatasetEntry(NoiseOptions, load, preset="cifar_fs", reads_files=False)
""",
    ),
}


def copy_source_with_extensions(root):
    for package in (metajax, experiments):
        shutil.copytree(Path(package.__file__).parent, root / package.__name__)
    catalog_path = root / "metajax/registry/catalog.py"
    for registry_name, (name, source) in EXTENSIONS.items():
        (root / f"metajax/registry/{name}.py").write_text(source)
        before, header, after = catalog_path.read_text().partition(f"\n{registry_name}:")
        line = f'        "{name}": "metajax.registry.{name}:ENTRY",\n'
        catalog_path.write_text(before + header + after.replace("    }", line + "    }", 1))


@pytest.mark.slow
def test_new_method_network_and_dataset_run_resume_and_load(tmp_path):
    copy_source_with_extensions(tmp_path)
    help_text = run_module("experiments", "noise", "--help", cwd=tmp_path).stdout
    assert all(f"--{name}:" in help_text for name in ("penalty", "depth", "side"))
    assert "--side" not in run_module("experiments.glyphs", "--helpfull", cwd=tmp_path).stdout

    command = "experiments noise --algo=penalized --penalty=0.5 --network=deep --depth=3 --side=4"
    command += " --steps=4 --steps_per_call=2 --validations=0 --eval_episodes=4 --optimizer=adam"
    command += " --run_dir=run --save_seconds=0 --pretrain_steps=0"
    process = run_module(*command.split(), cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    run_path = tmp_path / "run"
    assert json.loads((run_path / "metrics.jsonl").read_text().split("\n")[0])["penalty"] == 0.5

    expected_arrays = checkpoints.restore_latest(run_path / "checkpoints")
    shutil.rmtree(run_path / "checkpoints/4")
    (run_path / "result.json").unlink()
    assert "--penalty was 0.5" in run_module(*command.split(), "--penalty=1", cwd=tmp_path).stderr
    assert " 2/4 " in run_module(*command.split(), cwd=tmp_path).stderr
    assert_trees_equal(checkpoints.restore_latest(run_path / "checkpoints"), expected_arrays)

    program = f"""
import metajax
_, params, _, config = metajax.load("run")
print(config.penalty, *(layer["kernel"].shape for layer in params["body"].values()))
print(metajax.load({str(STORED_RUN)!r}).config.penalty)
"""
    stdout = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert stdout.splitlines() == ["0.5 (48, 6) (6, 6) (6, 6)", "0.25"]


def test_shared_option_requires_equal_type_and_meaning():
    class OwnDefault(GradientOptions):
        inner_lr: float = 0.5

    class OtherMeaning(Options):
        inner_lr: float = option(0.5, "Something else.")

    assert merge_options([GradientOptions, OwnDefault])().inner_lr == 0.01
    assert OwnDefault().inner_lr == 0.5
    with pytest.raises(metajax.InputError, match="--inner_lr must be at least 0; got -1"):
        OwnDefault(inner_lr=-1)
    with pytest.raises(TypeError, match="OtherMeaning declares --inner_lr"):
        merge_options([GradientOptions, OtherMeaning])


@pytest.mark.parametrize(
    "namespace",
    [
        {"inner_lr": 0.5},
        {"depth": 2, "__annotations__": {"depth": int}},
        {"depths": option((2,), "The depths."), "__annotations__": {"depths": tuple}},
    ],
)
def test_option_that_would_be_ignored_raises_on_definition(namespace):
    with pytest.raises(TypeError, match="Invalid"):
        type("Invalid", (GradientOptions,), namespace)


def test_command_has_flags_of_applicable_entries_only():
    assert {"svm_cost", "dropout", "backbone", "pixels"} <= describe_flags("omniglot").keys()
    assert not {"pixels", "tfds", "mirror", "preprocessing"} & describe_flags("cifar_fs").keys()
    assert not {"svm_cost", "dropout", "backbone", "ways"} & describe_flags("sinusoid").keys()
    assert describe_flags("sinusoid")["damping"].endswith("For --algo=imaml.")


def test_stored_config_may_lack_only_unused_options():
    values = json.loads((STORED_RUN / "run.json").read_text())["config"]
    del values["svm_cost"]
    assert parse_stored_config(values, "sinusoid").svm_cost == 0.1
    del values["inner_lr"]
    with pytest.raises(ValueError, match="'inner_lr' is missing"):
        parse_stored_config(values, "sinusoid")
