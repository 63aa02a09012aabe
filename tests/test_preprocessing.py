"""A run keeps the version of image preprocessing that it started with."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from metajax import classify
from metajax.classify.models import BUNDLED_MODEL_DIRECTORY
from metajax.data.drawings import normalization
from metajax.data.images.encoding import encode_files
from metajax.data.readers import files
from metajax.demo import app, models
from metajax.registry.builders import build_image_encoder
from metajax.registry.config import Config
from metajax.runs.run_directory import RunDirectory
from tests.support import SHAPES, assert_trees_equal, draw_shape
from tests.test_demo import encode_data_url
from tests.test_dinov2 import write_small_dinov2


def draw_shape_with_speck(shape="cross", jitter_seed=0):
    """A wide image, on which the versions differ for both drawings and DINOv2."""
    page = draw_shape(shape, size=100, jitter_seed=jitter_seed).crop((0, 0, 256, 150))
    page.putpixel((250, 140), 0)
    return page


@pytest.mark.slow
def test_unversioned_export_is_served_with_version_1_unless_built_in(tmp_path):
    exported = classify.load(shutil.copy(BUNDLED_MODEL_DIRECTORY / "reptile.npz", tmp_path))
    built_in, scan = classify.load(BUNDLED_MODEL_DIRECTORY / "reptile.npz"), draw_shape_with_speck()
    with_speck = normalization.normalize_drawing(scan, 1)
    without_speck = normalization.normalize_drawing(draw_shape("cross", size=100), 1)
    assert not np.array_equal(with_speck, without_speck)
    demo_models = [models.DemoModel("", "", model) for model in (exported, built_in)]
    for index, (model, expected) in enumerate([(exported, with_speck), (built_in, without_speck)]):
        assert_trees_equal(model.reader.prepare(scan), expected)
        request = {
            "support": [encode_data_url(draw_shape(shape)) for shape in SHAPES],
            "query": encode_data_url(scan),
        }
        response = (
            app.create_app(demo_models[index:]).test_client().post("/predict", json=request).json
        )
        assert response["seen"][-1] == expected.ravel().tolist()


@pytest.mark.parametrize("uses_backbone", [False, True])
def test_cache_separates_versions(tmp_path, uses_backbone):
    write_small_dinov2(tmp_path / "weights")
    options = {"backbone": str(tmp_path / "weights")} if uses_backbone else {"pixels": "drawing"}
    draw_shape_with_speck().save(path := tmp_path / "scan.png")
    files_by_class = {"a": [files.make_file(path)]}
    first, second = (
        encode_files(build_image_encoder(Config(**options, preprocessing=version)), files_by_class)[
            "a"
        ]
        for version in (1, 2)
    )
    assert not np.array_equal(first, second)


@pytest.mark.slow
def test_unversioned_run_resumes_and_retests_with_its_score(tmp_path):
    for index in range(24):
        (directory := tmp_path / f"data/class{index // 3}").mkdir(parents=True, exist_ok=True)
        draw_shape_with_speck(SHAPES[index // 3 % 3], index + 1).save(directory / f"{index}.png")
    values = {"algo": "protonet", "pixels": "drawing", "ways": 2, "steps": 2, "filters": 4}
    values |= {"validations": 0, "eval_episodes": 20, "optimizer": "adam"}

    def run_command(run_name, *flags, start=("-m", "experiments.images")):
        paths = f"--data_dir={tmp_path / 'data'}", f"--run_dir={tmp_path / run_name}"
        subprocess.run([sys.executable, *start, *paths, *flags], check=True, timeout=300)
        return RunDirectory(tmp_path / run_name).read_json("result.json")

    flags = [f"--{name}={value}" for name, value in values.items()]
    version_1_program = (
        "from experiments import supervised;"
        "supervised._read_resumed_values = lambda *_: {'preprocessing': 1};"
        "supervised.launch_dataset_command('images')"
    )
    expected = run_command("run", *flags, start=("-c", version_1_program))
    metadata = (run := RunDirectory(tmp_path / "run")).read_metadata()
    del metadata["config"]["preprocessing"]
    run.write_json("run.json", metadata)
    (run.path / "result.json").unlink()
    for result in (run_command("run", *flags), run_command("retest", f"--from_run={run.path}")):
        assert result["accuracy"] == expected["accuracy"]
        assert result["data"]["crc32"] == expected["data"]["crc32"]
