"""Duplicate images and modified data must not leak training examples into a test score."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from metajax import InputError, classify
from metajax.data.images import duplicates
from metajax.runs.run_directory import RunDirectory
from tests.commands import TINY_RUN
from tests.support import draw_shape
from tests.test_sources import CIFAR_CLASSES, make_image_files, write_files

SETTINGS = {**TINY_RUN, "algo": "protonet", "ways": 2, "image_size": 16, "validations": 0}


def make_photo(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(noise).resize((64, 48), Image.Resampling.BICUBIC)


def encode_image(image, image_format="png", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def decode_image(data):
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


def compute_digests(contents):
    return duplicates.identify_images(contents, decode_image)["digest"].tolist()


@pytest.mark.parametrize(
    "make_image", [make_photo, lambda seed: draw_shape("cross", jitter_seed=seed + 1)]
)
def test_duplicates_in_any_format_match_only_their_original(make_image):
    originals = [make_image(seed) for seed in range(40)]
    encoders = [
        lambda image: encode_image(image.convert("RGBA")),
        lambda image: encode_image(image, "bmp"),
        lambda image: encode_image(image, "webp", lossless=True),
        lambda image: encode_image(image, "jpeg", quality=30),
        lambda image: encode_image(image, "jpeg", quality=95, subsampling=0, progressive=True),
        lambda image: encode_image(decode_image(encode_image(image, "jpeg", quality=30))),
    ]
    contents = [encode(image) for encode in (encode_image, *encoders) for image in originals]
    digests = compute_digests(contents)
    assert len(set(digests)) == len(originals)
    assert digests == digests[: len(originals)] * (1 + len(encoders))


@pytest.mark.parametrize("image_format", ["png", "jpeg"])
def test_images_that_differ_in_four_pixels_are_distinct(image_format):
    images = [make_photo(0).resize((640, 480)) for _ in range(10)]
    for index, image in enumerate(images):
        image.paste(0, (50 * index, 20, 50 * index + 2, 22))
    assert len(set(compute_digests([encode_image(image, image_format) for image in images]))) == 10


def test_decode_count_is_linear_for_nearly_equal_jpegs():
    contents, decoded = [], []
    for index in range(100):
        image = Image.new("L", (64, 64), 255)
        image.putpixel(divmod(index, 64), 0)
        contents.append(encode_image(image, "jpeg"))
    duplicates.identify_images(
        contents, lambda content: decoded.append(content) or decode_image(content)
    )
    assert len(decoded) <= 6 * len(contents)


def test_support_duplicates_count_once_in_leave_one_out(tmp_path):
    model = classify.load("omniglot")
    originals = {
        "a": [draw_shape("circle"), draw_shape("cross")],
        "b": [draw_shape("circle", jitter_seed=1), draw_shape("cross", jitter_seed=1)],
    }
    for label, group in originals.items():
        for index, image in enumerate(group):
            formats = ("jpeg", "png", "tiff")
            write_files(
                tmp_path,
                {f"{label}/{index}.{suffix}": encode_image(image, suffix) for suffix in formats},
            )
    classifier = classify.fit(tmp_path, model)
    assert classifier.leave_one_out() == (0, 4)
    np.testing.assert_array_equal(
        classifier.support.inputs, classify.fit(originals, model).support.inputs
    )
    with pytest.raises(InputError, match=r"a\[1\] and b\[0\] are the same image"):
        classify.fit({"a": originals["a"], "b": np.asarray(draw_shape("cross"))}, model)


@pytest.fixture
def data_directory(tmp_path):
    names = [
        f"{name}/{index}.png"
        for name in ("train/a", "train/b", "test/c", "test/d")
        for index in range(3)
    ]
    write_files(
        tmp_path / "data", {name: encode_image(make_photo(seed)) for seed, name in enumerate(names)}
    )
    return tmp_path / "data"


@pytest.mark.parametrize("image_format", ["bmp", "jpeg"])
def test_image_in_two_parts_raises_error_with_both_paths(
    run_experiment, data_directory, image_format
):
    write_files(
        data_directory, {f"test/c/copy.{image_format}": encode_image(make_photo(0), image_format)}
    )
    with pytest.raises(InputError, match="are the same image") as error:
        run_experiment("images", data_dir="data", **SETTINGS)
    assert "train/a/0.png" in str(error.value)
    assert f"test/c/copy.{image_format}" in str(error.value)
    assert not (data_directory.parent / "run").exists()


@pytest.mark.slow
def test_duplicates_do_not_change_run_and_from_run_rejects_leaked_images(
    run_experiment, data_directory
):
    expected = run_experiment("images", data_dir="data", **SETTINGS)
    write_files(data_directory, {"test/c/0 copy.jpg": encode_image(make_photo(6), "jpeg")})
    shutil.copy(data_directory / "train/a/1.png", data_directory / "train/a/9.png")
    assert run_experiment("images", data_dir="data", **SETTINGS) == expected
    write_files(data_directory, {"test/c/new.png": encode_image(make_photo(99))})
    run_experiment("images", "extended", "run", data_dir="data")
    (data_directory / "train/a/0.png").rename(data_directory / "test/d/moved.png")
    with pytest.raises(InputError, match="test classes may hold training images"):
        run_experiment("images", "leaked", "run", data_dir="data")


@pytest.mark.slow
def test_from_run_tests_new_classes_and_never_trained_ones(
    run_experiment, data_directory, tmp_path
):
    def write_classes(directory, names):
        photos = {
            f"{name}/{index}.png": encode_image(make_photo(10 * ord(name[-1]) + index))
            for name in names
            for index in range(3)
        }
        write_files(tmp_path / directory, photos)

    def retest(run_dir, data_dir):
        return run_experiment("images", run_dir, "run", data_dir=data_dir)["data"]["split"]["test"]

    run_experiment("images", data_dir="data", **SETTINGS)
    write_classes("other", ["a", "x", "y"])
    assert retest("new", "other") == ["x", "y"]
    write_classes("data", ["test/z"])
    assert retest("superset", "data") == ["test/c", "test/d", "test/z"]
    shutil.copy(data_directory / "train/b/0.png", tmp_path / "other/x/leaked.png")
    with pytest.raises(InputError, match=r"trained on the image .*leaked\.png"):
        retest("leaked", "other")

    run_directory = RunDirectory(tmp_path / "run")
    metadata = run_directory.read_metadata()
    del metadata["data"]["train_digests"]  # As in format 1.
    run_directory.write_json("run.json", metadata)
    assert retest("format-1", "data") == ["test/c", "test/d", "test/z"]
    (data_directory / "train/a/0.png").rename(data_directory / "test/z/moved.png")
    with pytest.raises(InputError, match="test classes may hold training images"):
        retest("moved", "data")


@pytest.mark.slow
def test_benchmark_run_rejects_altered_data(run_experiment, tmp_path):
    write_files(tmp_path / "cifar_fs", make_image_files(CIFAR_CLASSES, "{name}/{j}.png", 32))
    settings = {**TINY_RUN, "algo": "protonet", "queries": 1, "train_shots": 1, "train_queries": 1}
    settings["pretrain_steps"] = 0
    expected = run_experiment("cifar_fs", **settings)
    assert run_experiment("cifar_fs", **settings) == expected
    shutil.copy(tmp_path / "cifar_fs/apple/0.png", tmp_path / "cifar_fs/whale/0.png")
    with pytest.raises(InputError, match="checksum"):
        run_experiment("cifar_fs", **settings)
    with pytest.raises(InputError, match="test classes may hold its training images"):
        run_experiment("cifar_fs", "retest", "run")
    description = json.loads((tmp_path / "run/run.json").read_text())
    del description["data"]["data_checksum"]  # As 0.5.0 stored it.
    (tmp_path / "run/run.json").write_text(json.dumps(description))
    assert run_experiment("cifar_fs", **settings) == expected
