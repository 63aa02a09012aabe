"""Labelling a user's images: the Python interface, the command, and the built-in models."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

import metajax
from metajax import InputError, classify
from metajax.classify.models import BUNDLED_MODEL_DIRECTORY
from metajax.data import omniglot
from metajax.data.drawings import normalization
from metajax.data.readers import files
from metajax.learners.protonet import make_prototype_head
from tests.support import SHAPES, assert_trees_close, draw_shape


@pytest.fixture(scope="module")
def model():
    return classify.load("omniglot")


def save_drawings(root, names):
    """Saves a perturbed drawing of shape `class` at each `class/file` in `names`."""
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        draw_shape(name.split("/")[0], size=120 + 9 * index, jitter_seed=index).save(root / name)


def run_classify_command(*args, cwd):
    command = [sys.executable, "-m", "metajax", "classify", *args]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("shape", SHAPES)
def test_normalization_is_invariant_to_scale_position_stroke_width_and_color(shape):
    reference_pixels = normalization.normalize_drawing(draw_shape(shape)) / 255
    variants = [
        draw_shape(shape, size=60, corner=(170, 20), pen_width=2),
        draw_shape(shape, pen_width=18),
        ImageOps.invert(draw_shape(shape)),
        ImageOps.colorize(draw_shape(shape), "yellow", "white"),
        draw_shape(shape).resize((3000, 3000)),
    ]
    compute_distance = lambda image: (
        np.abs(normalization.normalize_drawing(image) / 255 - reference_pixels).sum()
        / reference_pixels.sum()
    )
    assert max(map(compute_distance, variants)) < 0.6
    assert min(compute_distance(draw_shape(other)) for other in SHAPES if other != shape) > 1


def test_normalization_rejects_blank_image_and_accepts_single_pixel():
    image = Image.new("L", (50, 80), 200)
    with pytest.raises(InputError, match="blank"):
        normalization.normalize_drawing(image)
    image.putpixel((20, 20), 0)
    assert normalization.normalize_drawing(image)[14, 14] == 255


@pytest.mark.slow
def test_prediction_is_independent_of_batch_order_and_input_type(model, tmp_path):
    save_drawings(
        tmp_path / "support", ["circle/1.png", "cross/1.png", "cross/2.PNG", "zigzag/é 1.jpg"]
    )
    classifier = classify.fit(tmp_path / "support", model)
    queries = [
        draw_shape(shape, size=90, jitter_seed=index) for index in range(12) for shape in SHAPES
    ]
    batch_predictions = classifier.predict(queries)
    assert [prediction.label for prediction in batch_predictions] == [*SHAPES] * 12
    assert classifier.predict(queries[::-1]) == batch_predictions[::-1]
    assert [classifier.predict(query)[0] for query in queries] == batch_predictions
    assert classifier.predict(np.asarray(ImageOps.invert(queries[4]))) == [batch_predictions[4]]
    assert_trees_close(sum(batch_predictions[0].probabilities.values()), 1)
    assert classifier.leave_one_out() == (2, 2)


def test_leave_one_out_excludes_held_out_example(model):
    support = {
        "a": [draw_shape("circle"), draw_shape("cross")],
        "b": [draw_shape(shape, jitter_seed=1) for shape in SHAPES[:2]],
    }
    assert classify.fit(support, model).leave_one_out() == (0, 4)


def test_prototype_head_is_unbiased_by_class_size():
    rng = np.random.default_rng(0)
    centers, labels = 0.4 * rng.normal(size=(2, 400)), np.array([0] + [1] * 20)
    support = centers[labels] + rng.normal(size=(21, 400))
    kernel, bias = make_prototype_head().fit({}, support.astype("f"), np.eye(2, dtype="f")[labels])
    queries = centers[:, None] + rng.normal(size=(2, 200, 400))
    predicted_labels = (queries @ np.asarray(kernel) + np.asarray(bias)).argmax(-1)
    # Uncorrected distances would assign every query to the large class.
    assert (predicted_labels == [[0], [1]]).mean(1).min() > 0.7


@pytest.mark.slow
def test_gradient_based_model_balances_classes_and_rejects_extra_ways():
    model = classify.load(BUNDLED_MODEL_DIRECTORY / "reptile.npz")
    with pytest.raises(InputError, match="3-way reptile model, and cannot take 4 classes"):
        classify.fit(dict.fromkeys("abcd", draw_shape("cross")), model)
    one_step_model = model._replace(config=dataclasses.replace(model.config, eval_inner_steps=1))
    classifier = classify.fit(
        {
            "x": [draw_shape("cross", jitter_seed=index) for index in range(9)],
            "o": draw_shape("circle"),
        },
        one_step_model,
    )
    # From a zero head, the first step moves the bias by each class's weight in the loss.
    adapted = classifier.adapted if hasattr(classifier.adapted, "params") else classifier.adapted[0]
    assert_trees_close(adapted.params["head"]["bias"], np.zeros(3))
    (prediction,) = classifier.predict([draw_shape("circle", jitter_seed=2)])
    assert prediction.label == "o"


@pytest.mark.parametrize(
    ("support", "message"),
    [
        ({"a": draw_shape("cross")}, "at least 2 classes"),
        ({"a": draw_shape("cross"), "b": []}, r"at least 1 image in support\['b'\]; got 0"),
        ({"a": draw_shape("cross"), "b": "absent.png"}, r"absent\.png does not exist"),
        (
            {"a": draw_shape("cross"), "b": np.zeros((9, 9))},
            r"Expected a uint8 image.*got float64 \(9, 9\)",
        ),
        ({"a": draw_shape("cross"), "b": b"\x89PNG"}, "or a uint8 array; got bytes"),
        ({"a": draw_shape("cross"), "b": [3]}, "or a uint8 array; got int"),
        ({"a": draw_shape("cross"), "b": jax.device_put(np.zeros((9, 9), np.uint8))}, "is blank"),
        (
            {"a": draw_shape("cross"), "b": [draw_shape("cross"), Image.new("L", (9, 9))]},
            r"b\[1\]: it is",
        ),
    ],
)
def test_invalid_support_raises_descriptive_error(model, support, message):
    with pytest.raises(InputError, match=message):
        classify.fit(support, model)


def test_invalid_model_raises_descriptive_error(tmp_path):
    (tmp_path / "notes.npz").write_text("hello")
    stored_run = os.path.join(os.path.dirname(__file__), "stored/format-1")
    for name, message in [
        ("omniglott", "there is no omniglott"),
        (tmp_path, "not a run directory"),
        (tmp_path / "notes.npz", "not a run directory or an exported model"),
        (stored_run, "Expected a run on images; .*sinusoid"),
    ]:
        with pytest.raises(InputError, match=message):
            classify.load(name)
    metajax.export(stored_run, tmp_path / "model.npz")
    assert_trees_close(metajax.load(tmp_path / "model.npz")[1:3], metajax.load(stored_run)[1:3], 0)


@pytest.mark.core
@pytest.mark.slow
def test_command_labels_readable_images_and_reports_unreadable_ones(tmp_path):
    save_drawings(tmp_path / "support", ["circle/1.png", "circle/2.png", "cross/1.png"])
    (tmp_path / "support/cross").rename(tmp_path / "support/<b>крест")
    save_drawings(tmp_path / "new", ["cross/a.png", "circle/b.png"])
    (tmp_path / "new/broken.jpg").write_bytes(b"\xff\xd8\xff")
    options = ("--model=omniglot", "--support=support", "--json", "--sheet=sheet.html")
    process = run_classify_command(*options, "new", "missing.png", cwd=tmp_path)
    lines = [json.loads(line) for line in process.stdout.splitlines()]
    assert {line["path"]: line["label"] for line in lines} == {
        "new/circle/b.png": "circle",
        "new/cross/a.png": "<b>крест",
    }, process.stderr
    assert lines[0]["probabilities"].keys() == {"circle", "<b>крест"}
    assert process.returncode == 1
    assert "new/broken.jpg" in process.stderr
    assert "missing.png does not exist" in process.stderr
    assert "2 of 4 images" in process.stderr
    assert "leave-one-out accuracy 100% (2 of 2)" in process.stderr
    sheet = (tmp_path / "sheet.html").read_text("utf-8")
    assert (sheet.count("<img"), "<b>крест" in sheet, "&lt;b&gt;крест" in sheet) == (2, False, True)
    assert sum(path.stat().st_size for path in BUNDLED_MODEL_DIRECTORY.iterdir()) < 2**21


@pytest.mark.slow
def test_bundled_model_is_accurate_on_omniglot_test_classes(model, real_data_directory):
    image_files = files.list_files(real_data_directory / "omniglot/images_evaluation.zip")
    classes = files.group_by_class(image_files, lambda path: "/".join(path.parts[-3:-1]))
    names, rng, is_correct = (
        omniglot.split_names(list(classes), "vinyals")["test"],
        np.random.default_rng(0),
        [],
    )
    for _ in range(50):
        sampled_names = rng.choice(names, 20, replace=False)
        pairs = {
            name: [classes[name][index] for index in rng.choice(20, 2, False)]
            for name in sampled_names
        }
        classifier = classify.fit({name: pair[0] for name, pair in pairs.items()}, model)
        predictions = classifier.predict([pair[1] for pair in pairs.values()])
        is_correct += [
            prediction.label == name
            for prediction, name in zip(predictions, sampled_names, strict=True)
        ]
    assert np.mean(is_correct) > 0.94


@pytest.mark.slow
def test_dinov2_is_accurate_with_every_head(real_data_directory):
    files_by_class = files.group_by_class(
        files.list_files(real_data_directory / "cifar_fs/val.zip"), lambda path: path.parent.name
    )
    sizes = {"butterfly": 1, "camel": 6, "television": 2, "tractor": 3}
    support = {name: files_by_class[name][:size] for name, size in sizes.items()}
    queries = [file for name in sizes for file in files_by_class[name][-5:]]
    for head in ("prototype", "ridge", "svm"):
        predictions = classify.fit(support, classify.load("dinov2", head)).predict(queries)
        is_correct = [label == path.split("/")[-2] for path, label, _ in predictions]
        assert np.mean(is_correct) >= 0.9
