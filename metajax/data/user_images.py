"""A user's image files as train, val and test classes, with checksums that detect changes."""

import base64
from collections.abc import Callable, Iterator

import numpy as np

from metajax.data.disk_arrays import DiskArray, compute_checksum
from metajax.data.images import duplicates
from metajax.data.images.encoding import ImageEncoder, encode_files
from metajax.data.readers import labels
from metajax.data.readers.files import File
from metajax.data.tasks.episodes import Classes
from metajax.types import InputError, JsonObject

_STORED_DIGEST_BYTES = 6  # Two sets of 100,000 images share one by chance once in 30,000 times.

type Split = dict[str, list[str]]
"""The class names under "train", "val" and "test"."""


def _drop_duplicates(
    files_by_class: dict[str, list[File]],
    identities: dict[str, duplicates.Identities],
    report: Callable[[str], None],
) -> dict[str, list[File]]:
    all_files = [file for files in files_by_class.values() for file in files]
    class_names = [name for name, files in files_by_class.items() for _ in files]
    indices = duplicates.select_distinct(
        np.concatenate([identities[name] for name in files_by_class]),
        class_names,
        [str(file.location) for file in all_files],
    )
    if copy_count := len(all_files) - len(indices):
        report(f"Ignoring {copy_count} of {len(all_files)} images as copies within a class.")
    distinct_files: dict[str, list[File]] = {}
    for index in indices:
        distinct_files.setdefault(class_names[index], []).append(all_files[index])
    return distinct_files


def extend_split(trained_split: Split, class_names: list[str]) -> Split:
    """Assigns classes as a trained run did. A new one is for testing, unless it is in val/."""
    part_by_label = {
        labels.strip_part(name): part for part, names in trained_split.items() for name in names
    }
    split: Split = {part: [] for part in trained_split}
    for name in sorted(class_names):
        new_part = "val" if labels.get_part(name) == "val" and trained_split["val"] else "test"
        split[part_by_label.get(labels.strip_part(name), new_part)].append(name)
    # The stored order determines the episodes.
    return {
        part: trained_split[part] if set(names) == set(trained_split[part]) else names
        for part, names in split.items()
    }


def _shorten_digests(identities: duplicates.Identities) -> Iterator[str]:
    for digest in identities["digest"]:
        yield base64.b64encode(digest.tobytes()[:_STORED_DIGEST_BYTES]).decode()


def _check_no_training_images(
    flag_name: str,
    trained_digests: str,
    test_names: list[str],
    files_by_class: dict[str, list[File]],
    identities: dict[str, duplicates.Identities],
) -> None:
    digests = set(trained_digests.split())
    for name in test_names:
        for file, digest in zip(
            files_by_class[name], _shorten_digests(identities[name]), strict=True
        ):
            if digest in digests:
                raise InputError(
                    f"--{flag_name} was trained on the image {file.path}, so the test classes may "
                    "hold training images. Remove it, or train again."
                )


def _check_original_classes(
    trained_metadata: JsonObject, classes: Classes, report: Callable[[str], None]
) -> None:
    """Checks a run of format 1, which has only one checksum of all its classes.

    If they are unchanged, no other class has their images, because `_drop_duplicates` refuses that.
    """
    original_names = {name for names in trained_metadata["split"].values() for name in names}
    if not original_names <= set(classes.names):
        report("--from_run has no digests of its training images, so only class names are checked.")
        return
    original_classes = classes.subset(name for name in classes.names if name in original_names)
    checksum = compute_checksum(original_classes.packed().examples)
    if checksum != trained_metadata["crc32"]:
        raise InputError(
            f"--from_run has the crc32 {trained_metadata['crc32']}; got {checksum}. Its classes "
            "changed, so the test classes may hold training images. Restore them, or train again."
        )


def _check_no_training_classes(trained_split: Split, test_names: list[str]) -> None:
    """Checks a warm start of format 1, which has no digests of its images."""
    trained_labels = set(map(labels.strip_part, trained_split["train"]))
    if shared_labels := trained_labels.intersection(map(labels.strip_part, test_names)):
        raise InputError(
            f"--warm_start was trained on a class named {min(shared_labels)!r}, which is a "
            "validation or test class here. Use that run's split, or train it again."
        )


def load_splits(
    files_by_class: dict[str, list[File]],
    split: Split,
    encoder: ImageEncoder,
    *,
    keep_duplicates: bool,
    trained_metadata: JsonObject | None,
    warm_start_metadata: JsonObject | None,
    report: Callable[[str], None],
) -> tuple[dict[str, Classes], JsonObject]:
    """Returns the classes that `split` names under train, val and test, and their run metadata.

    Args:
        trained_metadata: the `data` of a run to test, none of whose training images may be in the
            other splits.
        warm_start_metadata: the same of a run that supplies the initial weights. Its training
            images count among this run's.
    """
    identities = duplicates.identify_files(files_by_class)
    source_metadata = trained_metadata or warm_start_metadata or {}
    trained_digests = source_metadata.get("train_digests", "")
    # A published data set can have copies on both sides of its own split.
    if not (keep_duplicates and (trained_metadata or split == source_metadata.get("split"))):
        flag_name = "from_run" if trained_metadata else "warm_start"
        names = split["val"] + split["test"]
        _check_no_training_images(flag_name, trained_digests, names, files_by_class, identities)
    if warm_start_metadata and "split" in warm_start_metadata and not trained_digests:
        _check_no_training_classes(warm_start_metadata["split"], split["val"] + split["test"])
    if not keep_duplicates:
        files_by_class = _drop_duplicates(files_by_class, identities, report)
    classes = encode_files(encoder, files_by_class)
    if isinstance(classes.examples, DiskArray):
        report(f"Streaming {classes.examples.nbytes / 1e9:.3g} GB of decoded inputs from disk.")
    train_digests = {x for name in split["train"] for x in _shorten_digests(identities[name])}
    if warm_start_metadata:
        train_digests.update(trained_digests.split())
    metadata = {
        "split": split,
        "crc32": compute_checksum(classes.examples),
        "train_digests": " ".join(sorted(train_digests)),
    }
    if trained_metadata and not trained_digests:
        _check_original_classes(trained_metadata, classes, report)
    # Without packing, each split would put the images of all splits on the device.
    return {name: classes.subset(names).packed() for name, names in split.items()}, metadata
