"""Determines which level of a directory tree or zip holds the class directories."""

import functools
import itertools
import logging
import posixpath
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from metajax.data.readers import files, labels
from metajax.data.readers.files import File
from metajax.types import InputError

type Components = tuple[str, ...]

# Tools name their hidden directories like this, unlike labels such as `.NET` and `.22 LR`.
_TOOL_DIRECTORY = re.compile(r"\.[a-z_][\w.-]*")


def _format_pattern(root: Path, depth: int) -> str:
    return repr(str(root.joinpath(*"*" * depth)))


def _find_hidden_index(directory: Components) -> int | None:
    return next((i for i, name in enumerate(directory) if _TOOL_DIRECTORY.fullmatch(name)), None)


def _count_wrappers(directories: Collection[Components]) -> int:
    """Counts the leading components that all `directories` share, leaving at least one in each."""
    levels = zip(*(directory[:-1] for directory in directories), strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))


def _make_nesting_error(root: Path, parent: Components, children: Collection[str]) -> InputError:
    first_child, second_child, *_ = sorted(children)
    return InputError(
        f"{root.joinpath(*parent)} has the subdirectories {first_child!r} and {second_child!r}, "
        f"which may be one class or several. Instead of {root}, pass "
        f"{_format_pattern(root, len(parent))} for one class, "
        f"{_format_pattern(root, len(parent) + 1)} for several, or a CSV of path and label."
    )


def _check_depth(root: Path, names: dict[Components, str], directories: set[Components]) -> None:
    """Raises `InputError` if the directories at another depth could equally be the classes.

    Args:
        names: the name of each candidate class directory.
        directories: the directories that directly hold images.
    """
    get_label = labels.strip_part if labels.has_parts(names.values()) else str
    paths = {directory: tuple(get_label(name).split("/")) for directory, name in names.items()}
    wrapper_count = _count_wrappers(paths.values())
    first_paths: dict[str, Components] = {}
    for directory, path in paths.items():
        path = path[wrapper_count:]
        if (first_path := first_paths.setdefault(path[0], path)) != path:
            parent = directory[: len(directory) - len(path) + 1]
            raise _make_nesting_error(
                root, parent, {"/".join(class_path[1:]) for class_path in (first_path, path)}
            )
    depth = len(next(iter(names)))
    children: dict[Components, set[str]] = {}
    for directory in sorted(directories):
        # A directory with images of its own is a class, and its subdirectories join it.
        if (parent := directory[:depth]) not in directories:
            children.setdefault(parent, set()).add("/".join(directory[depth:]))
            if len(children[parent]) > 1:
                raise _make_nesting_error(root, parent, children[parent])


def _infer_depth(root: Path, files_by_directory: dict[Components, list[File]]) -> int:
    """Returns the depth of the shallowest image, which must be inside a class directory."""
    visible_directories = [
        directory for directory in files_by_directory if _find_hidden_index(directory) is None
    ]
    shallowest = min(visible_directories or files_by_directory, key=len)
    depth = len(shallowest)
    candidates = {directory[:depth] for directory in visible_directories}
    if depth and len(candidates) > 1:
        is_outside_class = all(labels.parse_part(directory[-1]) for directory in candidates)
        is_outside_class &= len({directory[:-1] for directory in candidates}) == 1
    else:
        is_outside_class = not depth or any(
            len(directory) > depth for directory in visible_directories
        )
    if is_outside_class:
        raise _make_unlabelled_error(files_by_directory[shallowest][0])
    for directory in files_by_directory:
        if (index := _find_hidden_index(directory)) is not None and index < depth:
            raise InputError(
                f"The hidden directory {root.joinpath(*directory[: index + 1])} has images. Move "
                f"it, or read it too by passing {_format_pattern(root, depth)} instead of {root}."
            )
    return depth


def _is_part_level(directories: Collection[Components]) -> bool:
    """Returns whether `directories` are parts inside classes, as in `cat/train` and `dog/test`."""
    parts = {labels.parse_part(directory[-1]) for directory in directories}
    return (
        None not in parts
        and len(parts) > 1
        and len({directory[:-1] for directory in directories}) > 1
    )


def _make_unlabelled_error(file: File) -> InputError:
    return InputError(
        f"Expected each image inside a class directory; got {file.path}. Create a directory for "
        "each class."
    )


def group_by_directory(
    root: Path, image_files: Sequence[File], class_depth: int | None = None
) -> dict[str, list[File]]:
    """Groups the images under `root` into classes, named without their wrapping directories.

    Args:
        class_depth: the level of the class directories below `root`. By default it is inferred,
            and an ambiguous tree raises `InputError`.
    """
    root_path = PurePosixPath(root.as_posix())

    @functools.cache  # The files of a directory share one tuple.
    def parse_directory(location: str) -> Components:
        return PurePosixPath(location).relative_to(root_path).parts

    def get_directory(file: File) -> Components:
        return parse_directory(posixpath.dirname(file.location))

    directories = list(map(get_directory, image_files))
    files_by_directory: dict[Components, list[File]] = {}
    for directory, file in zip(directories, image_files, strict=True):
        files_by_directory.setdefault(directory, []).append(file)
    depth = class_depth or _infer_depth(root, files_by_directory)
    if _is_part_level(
        [directory[:depth] for directory in files_by_directory if len(directory) >= depth]
    ):
        depth = class_depth = depth - 1
    hidden_directories = {
        directory
        for directory in files_by_directory
        if _find_hidden_index(directory[depth:]) is not None
    }
    if hidden_directories:
        logging.warning(
            "Skipping hidden directories such as %s.", root.joinpath(*min(hidden_directories))
        )
    files_by_class_directory: dict[Components, list[File]] = {}
    for directory, file in zip(directories, image_files, strict=True):
        if len(directory) < depth:
            raise _make_unlabelled_error(file)
        if directory not in hidden_directories:
            files_by_class_directory.setdefault(directory[:depth], []).append(file)
    for directory in files.list_directories(root):
        is_class = len(directory) == depth and _find_hidden_index(directory) is None
        if is_class and directory not in files_by_class_directory:
            raise InputError(
                "Expected at least one image in the class directory "
                f"{root_path.joinpath(*directory)}; found none."
            )
    wrapper_count = _count_wrappers(files_by_class_directory)
    # macOS stores names in NFD, with an accented letter as two code points.
    names = {
        directory: unicodedata.normalize("NFC", "/".join(directory[wrapper_count:]))
        for directory in files_by_class_directory
    }
    if not class_depth:
        _check_depth(root, names, files_by_directory.keys() - hidden_directories)
    labels.check_spellings(
        (labels.strip_part(name), str(root_path.joinpath(*directory)))
        for directory, name in names.items()
    )
    members = [
        (names[directory], file)
        for directory, group in files_by_class_directory.items()
        for file in group
    ]
    parts = labels.infer_directory_parts(
        [() if labels.get_part(name) else get_directory(file)[depth:] for name, file in members],
        [str(file.location) for _, file in members],
    )
    classes: dict[str, list[File]] = {}
    for (name, file), part in zip(members, parts, strict=True):
        classes.setdefault(f"{part}/{name}" if part else name, []).append(file)
    return classes
