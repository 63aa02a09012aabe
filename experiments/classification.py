"""Builds the job of a few-shot classification data set."""

import functools
import zlib

from experiments.command import print_on_primary_process
from experiments.feature_tests import move_to_features
from experiments.jobs import build_supervised_job
from experiments.warm_starts import SourceRun
from metajax import parallel
from metajax.data.disk_arrays import DiskArray, update_checksum
from metajax.data.images.encoding import encode_pixels
from metajax.data.tasks.augmentation import Augmentation
from metajax.data.tasks.episodes import Classes, episodes
from metajax.registry.builders import build_image_encoder
from metajax.registry.config import Config
from metajax.registry.entries import ClassificationData
from metajax.runs import checkpoints
from metajax.runs.fingerprint import compute_test_checksum
from metajax.runs.job import Evaluation, Job, Model, evaluate_supervised
from metajax.runs.model_io import StoredRun
from metajax.types import InputError, JsonObject, Learner, Sampler

# Images of each class that a backbone encodes. Each takes a CPU about 50 ms.
_MAX_ENCODED_CLASS_SIZE = {"train": 100, "val": 100, "test": None}
_ROTATION_COUNT = 4


def _make_train_sampler(config: Config, classes: Classes, symmetry_count: int) -> Sampler:
    if config.train_ways != config.ways and not config.capabilities.supports_any_ways:
        raise InputError(
            f"--algo={config.algo} learns a {config.ways}-way head, so --train_ways must match; "
            f"got {config.train_ways}."
        )
    augmentation = Augmentation(config.crop, config.flip, config.jitter)
    if config.backbone and augmentation != Augmentation():
        raise InputError(
            "--backbone computes features once, so it allows no --crop, --flip or --jitter; "
            f"got {config.crop}, {config.flip} and {config.jitter}."
        )
    return episodes(
        classes,
        ways=config.train_ways,
        shots=config.train_shots,
        queries=config.train_queries,
        min_shots=1 if config.random_shots else None,
        symmetries=symmetry_count,
        augment=None if config.backbone else augmentation,
        global_labels=config.capabilities.uses_global_labels,
    )


def _compute_checksum(splits: dict[str, Classes]) -> str:
    """Returns the CRC-32 of the splits' class names, sizes and examples, in any storage order."""
    checksum = 0
    for split_name, classes in splits.items():
        header = ascii((split_name, classes.names, classes.sizes.tolist()))
        checksum = zlib.crc32(header.encode(), checksum)
        for start, size in zip(classes.starts, classes.sizes, strict=True):
            checksum = update_checksum(classes.examples[start : start + size], checksum)
    return f"{checksum:08x}"


def _check_benchmark_unchanged(flag_name: str, run_metadata: JsonObject, checksum: str) -> None:
    expected_checksum = run_metadata["data"].get("data_checksum", checksum)
    if checksum != expected_checksum:
        raise InputError(
            f"--{flag_name} was trained on data with checksum {expected_checksum}; got {checksum}, "
            "so the test classes may hold its training images. Pass the original data as "
            "--data_dir, with that run's split and pixel format."
        )


def build_job(
    dataset_name: str,
    config: Config,
    data: ClassificationData,
    trained_run: StoredRun | None = None,
    warm_start: SourceRun | Job | None = None,
) -> Job:
    """Returns the job that trains on `data` from `warm_start`, or tests `trained_run` on it."""
    if min(config.ways, config.train_ways) < 2:
        raise InputError(
            "Classification requires at least 2 ways; "
            f"got --ways={config.ways} and --train_ways={config.train_ways}."
        )
    has_rotations = data.has_rotated_classes and not config.backbone  # Features have no rotation.
    if config.mirror and not has_rotations:
        raise InputError("--mirror requires the pixels of characters; photos have --flip.")
    splits, checksum = data.splits, _compute_checksum(data.splits)
    if trained_run and data.metadata is None:
        _check_benchmark_unchanged("from_run", trained_run.metadata, checksum)
    warm_start_checksum = trained_run and trained_run.metadata["data"].get("warm_start_checksum")
    if isinstance(warm_start, SourceRun):
        if data.metadata is None and warm_start.metadata["experiment"] == dataset_name:
            _check_benchmark_unchanged("warm_start", warm_start.metadata, checksum)
        warm_start_checksum = f"{checkpoints.compute_checksum(warm_start.arrays):08x}"
    if config.backbone and splits[config.eval_on].examples.ndim == 4:
        encoder = build_image_encoder(config)
        splits = {
            name: encode_pixels(encoder, classes, _MAX_ENCODED_CLASS_SIZE[name])
            for name, classes in splits.items()
        }
    arrays = [classes.examples for classes in splits.values()]
    parallel.check_device_memory(sum(x.nbytes for x in arrays if not isinstance(x, DiskArray)))
    train_symmetries = _ROTATION_COUNT * (2 if config.mirror else 1) if has_rotations else 1
    test_symmetries = _ROTATION_COUNT if has_rotations and data.rotates_test_classes else 1
    make_test_sampler = functools.partial(
        episodes, ways=config.ways, queries=config.queries, symmetries=test_symmetries
    )
    test_sampler = make_test_sampler(splits[config.eval_on], shots=config.shots)

    class_count = len(splits["train"]) * train_symmetries
    if trained_run:
        class_count = trained_run.metadata["data"]["classes"]

    def make_samplers() -> tuple[Sampler, Sampler | None]:
        train_sampler = _make_train_sampler(config, splits["train"], train_symmetries)
        if config.validations and len(splits["val"]) * test_symmetries >= config.ways:
            return train_sampler, make_test_sampler(splits["val"], shots=config.val_shots)
        if config.validations:
            print_on_primary_process(
                f"Not validating: there are {len(splits['val'])} validation classes."
            )
        return train_sampler, None

    def evaluate_model(learner: Learner, model: Model) -> Evaluation:
        sampler, classes = test_sampler, splits[config.eval_on]
        if test_symmetries == 1 and (
            moved := move_to_features(config, model, classes, class_count)
        ):
            learner, model, classes = moved
            sampler = make_test_sampler(classes, shots=config.shots)
        evaluation = evaluate_supervised(
            config, learner, model, sampler, transductive=config.transductive
        )
        return evaluation._replace(
            protocol={"queries": config.queries, "split": config.split},
            test_checksum=compute_test_checksum(test_sampler, config.eval_episodes),
        )

    data_metadata = {
        "input_shape": splits[config.eval_on].examples.shape[1:],
        "classes": class_count,
        "data_checksum": checksum,
        "warm_start_checksum": warm_start_checksum,
        **(data.metadata or {}),
    }
    source = trained_run or make_samplers()
    return build_supervised_job(
        dataset_name, config, data_metadata, source, evaluate_model, warm_start
    )
