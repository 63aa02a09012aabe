"""Images that stay on disk give the results of images in memory, in flat memory."""

import errno
import os
import shutil
import tracemalloc
import zlib

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import metajax
from metajax import InputError, parallel
from metajax.data import cache, disk_arrays
from metajax.data.disk_arrays import DiskArray
from metajax.data.tasks.augmentation import Augmentation
from tests.commands import TINY_RUN
from tests.support import assert_trees_equal

LIMIT_VARIABLE = "METAJAX_IN_MEMORY_LIMIT_MB"
EPISODE_SIZES = {"ways": 2, "shots": 1, "queries": 2}


def write_images(root, class_sizes, side=8, seed=0):
    rng, pixels_by_class = np.random.default_rng(seed), {}
    for class_index, class_size in enumerate(class_sizes):
        name = f"c{class_index}"
        (root / name).mkdir(parents=True, exist_ok=True)
        pixels_by_class[name] = rng.integers(0, 256, (class_size, side, side, 3), np.uint8)
        for index, pixels in enumerate(pixels_by_class[name]):
            Image.fromarray(pixels).save(root / name / f"{index:04}.bmp")
    return pixels_by_class


@pytest.fixture
def pixels_by_class(tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    return write_images(tmp_path / "data", [4, 5, 70, 4, 6, 4, 9, 5])


@pytest.fixture
def load_splits(tmp_path, pixels_by_class):
    defaults = {"image_size": 8, "ways": 2}
    return lambda **options: metajax.load_image_classes(tmp_path / "data", **defaults | options)


def make_learner():
    weights = jax.random.normal(jax.random.key(0), (8 * 8 * 3, 4)) / 10
    return metajax.protonet(metajax.lift(lambda w, x: x.reshape(len(x), -1) @ w, weights), 2)


def test_disk_rows_equal_the_files_after_the_cache_is_deleted(
    load_splits, pixels_by_class, monkeypatch
):
    splits = load_splits()
    shutil.rmtree(cache.get_cache_directory())
    monkeypatch.setattr(disk_arrays, "BLOCK_BYTES", 500)
    assert sum(map(len, splits.values())) == len(pixels_by_class)
    for classes in splits.values():
        assert isinstance(classes.examples, DiskArray)
        expected = np.concatenate([pixels_by_class[name] for name in classes.names])
        rows = np.array([[3, 4, 4], [0, 1, 7]])
        assert_trees_equal(np.asarray(classes.examples[rows]), expected[rows])
        assert classes.examples.checksum == zlib.crc32(expected.data)
        for name in classes.names:
            assert_trees_equal(classes.subset([name])[name], pixels_by_class[name])


@pytest.mark.core
@pytest.mark.slow
def test_streamed_and_in_memory_runs_give_equal_weights_and_scores(load_splits, monkeypatch):
    def train_and_evaluate(splits):
        learner, augment = make_learner(), Augmentation(flip=True)
        train = metajax.episodes(splits["train"], **EPISODE_SIZES, augment=augment)
        state = metajax.train(
            learner, train, optax.sgd(0.1), steps=3, meta_batch=5, chunk=2, progress=False
        )
        test = metajax.episodes(splits["test"], **EPISODE_SIZES)
        scores = metajax.evaluate(learner, *state[:2], test, episodes=11, chunk=2)
        return state.params, scores.values

    streamed = train_and_evaluate(load_splits())
    monkeypatch.delenv(LIMIT_VARIABLE)
    splits = load_splits()
    assert isinstance(splits["train"].examples, np.ndarray)
    assert_trees_equal(streamed, train_and_evaluate(splits))


@pytest.mark.slow
def test_command_streams_data_larger_than_memory_with_equal_results(
    run_experiment, pixels_by_class, tmp_path, monkeypatch
):
    settings = TINY_RUN | {"algo": "protonet", "ways": 2, "image_size": 16, "data_dir": "data"}
    in_memory_sizes = []
    with monkeypatch.context() as patch:
        patch.setattr(parallel, "check_device_memory", in_memory_sizes.append)
        streamed = run_experiment("images", "streamed", **settings)
    assert in_memory_sizes == [0]
    model = metajax.load(tmp_path / "streamed")
    monkeypatch.delenv(LIMIT_VARIABLE)
    expected = run_experiment("images", "in-memory", **settings)
    assert streamed["data"] == expected["data"]
    assert streamed["test_checksum"] == expected["test_checksum"]
    assert streamed["episode_scores"] == expected["episode_scores"]
    assert_trees_equal(model.params, metajax.load(tmp_path / "in-memory").params)
    assert run_experiment("images", "streamed", **settings) == streamed


@pytest.mark.slow
def test_experiment_continues_on_the_same_images_only(load_splits, tmp_path, monkeypatch):
    def run_experiment(steps, **options):
        splits = load_splits(**options)
        train, test = (metajax.episodes(splits[x], **EPISODE_SIZES) for x in ("train", "test"))
        arguments = {"name": "protonet", "episodes": 4, "meta_batch": 2, "progress": False}
        return metajax.experiment(
            tmp_path / "run",
            make_learner(),
            train,
            optax.sgd(0.1),
            test=test,
            steps=steps,
            **arguments,
        )

    write_images(tmp_path / "data", [70] * 8)
    with monkeypatch.context() as patch:
        patch.delenv(LIMIT_VARIABLE)
        first = run_experiment(1)
    assert not np.array_equal(run_experiment(2).params["body"], first.params["body"])
    with pytest.raises(InputError, match="crc32 of the data changed"):
        run_experiment(2, split_seed=1)
    write_images(tmp_path / "data", [1] * 8, seed=1)
    with pytest.raises(InputError, match="crc32 of the data changed"):
        run_experiment(2)


def test_loading_memory_does_not_scale_with_pixels(tmp_path, monkeypatch):
    def measure_peak(class_size):
        write_images(tmp_path / str(class_size), [class_size] * 2)
        tracemalloc.start()
        try:
            metajax.load_image_classes(tmp_path / str(class_size), image_size=64, ways=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    monkeypatch.setattr(cache, "BLOCK_BYTES", 2**16)
    measure_peak(1)  # The first call imports modules.
    assert (measure_peak(300) - measure_peak(100)) / 400 < 1000  # An input has 12,288 bytes.


def test_directory_above_the_cache_limit_is_decoded_once(load_splits, monkeypatch):
    monkeypatch.setenv("METAJAX_CACHE_LIMIT_GB", "0")
    expected = load_splits()["test"].examples.checksum
    monkeypatch.setattr(Image, "open", lambda *args, **kwargs: pytest.fail("Decoded again."))
    assert load_splits()["test"].examples.checksum == expected


def test_insufficient_disk_space_is_reported_before_decoding(load_splits, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"Expected 2.05e-05 GB .* got 1e-05 GB.*METAJAX_CACHE"):
        load_splits()


def test_disk_that_fills_up_is_reported_and_leaves_no_file():
    def decode():
        yield "a", np.zeros((2, 2), np.uint8)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match=r"decoded: No space left on device.*METAJAX_CACHE"):
        cache.open_cached_classes("x", [], decode)
    assert not list((cache.get_cache_directory() / "decoded").iterdir())


def test_failed_read_is_logged_and_gives_nan_inputs(load_splits, caplog):
    classes = load_splits()["train"]
    (path,) = cache.get_cache_directory().glob("decoded/*-images-*")
    os.truncate(path, 100)
    task = jax.jit(metajax.episodes(classes, **EPISODE_SIZES))(jax.random.key(0))
    assert all(np.isnan(batch.inputs).all() for batch in task)
    assert "got the end of the file" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 0}, "image_size"),
        ({"pixels": "rgb"}, "pixels"),
        ({"pixels": "drawing", "backbone": "dinov2"}, "Expected pixels='colour'"),
    ],
)
def test_invalid_options_raise_descriptive_errors(load_splits, options, message):
    with pytest.raises(InputError, match=message):
        load_splits(**options)
