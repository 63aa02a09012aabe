"""Listing, locating and downloading a data set's files, in directories or zip archives."""

import dataclasses
import hashlib
import logging
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

import ftfy

from metajax.data.cache import get_cache_directory
from metajax.types import InputError

# Names that operating systems and tools create. A leading dot is not enough: `.NET` is a label.
_SYSTEM_NAME = re.compile(
    r"""__MACOSX | __pycache__ | Thumbs\.db | desktop\.ini | @eaDir | \$RECYCLE\.BIN
    | System\ Volume\ Information | lost\+found
    | \.( _.* | DS_Store | AppleDouble | Spotlight-V100 | fseventsd | TemporaryItems
        | DocumentRevisions-V100 | Trash(es|-.*|ed-.*)? | @?_*thumb(s|nails)? | picasaoriginals
        | git(hub)? | hg | svn | dvc | ipynb_checkpoints | (\w+_)?cache | venv | idea | vscode )""",
    re.VERBOSE | re.IGNORECASE,
)
_UTF8_NAME_FLAG = 0x800
# The zip format stores other names in the DOS code page, and Windows still writes them so. This
# one has the accented letters of code page 437 at the same positions.
_DOS_ENCODING = "cp850"
_DOWNLOAD_RETRY_COUNT = 2
_DOWNLOAD_TIMEOUT_SECONDS = 30  # For connecting and for each read, not for the whole file.


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A file or a zip member. A plain file costs one string, since there can be millions.

    Attributes:
        location: its path, with forward slashes.
        container: the file on disk that holds it, if that is another one.
        reader: returns its bytes from `container`.
    """

    location: str | PurePosixPath
    container: Path | None = None
    reader: Callable[[], bytes] | None = None

    @property
    def path(self) -> PurePosixPath:
        """The parsed `location`."""
        return PurePosixPath(self.location)

    @property
    def source(self) -> Path:
        """The file on disk."""
        return self.container or Path(self.location)

    def read(self) -> bytes:
        """Returns the contents."""
        return self.reader() if self.reader else self.source.read_bytes()


def is_user_entry(name: str) -> bool:
    """Returns whether `name` is not one that an operating system or a tool creates."""
    return not _SYSTEM_NAME.fullmatch(name)


def make_file(path: Path) -> File:
    """Returns the `File` for a path on disk."""
    return File(path.as_posix())


def _raise_walk_error(error: OSError) -> None:
    raise error  # By default, `os.walk` skips a directory that it cannot read.


def _walk_directory(root: Path) -> Iterator[tuple[Path, list[str]]]:
    for directory, subdirectories, filenames in os.walk(
        root, onerror=_raise_walk_error, followlinks=True
    ):
        subdirectories[:] = sorted(filter(is_user_entry, subdirectories))
        yield Path(directory), sorted(filter(is_user_entry, filenames))


def _read_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    try:
        return archive.read(entry)
    except Exception as error:  # Each decompressor has its own exception types.
        raise InputError(f"Cannot extract from {archive.filename}: {error!r}") from error


def _decode_member_name(entry: zipfile.ZipInfo) -> tuple[str, bool]:
    """Returns the member's name, and whether the archive stores it as Unicode."""
    name = entry.filename.replace("\\", "/")
    # `filename` differs from `orig_filename` when it comes from a Unicode Path extra field.
    if entry.flag_bits & _UTF8_NAME_FLAG or name != entry.orig_filename.replace("\\", "/"):
        return name, True
    name_bytes = name.encode("cp437")
    text, encoding = ftfy.guess_bytes(name_bytes)  # macOS writes UTF-8 without the flag.
    is_unicode = encoding.startswith("utf")
    return text if is_unicode else name_bytes.decode(_DOS_ENCODING), is_unicode


def _iterate_zip_members(
    root: Path,
) -> Iterator[tuple[tuple[str, ...], Callable[[], bytes] | None, bool]]:
    """Yields each member's path components, reader (None for a directory) and Unicode flag."""
    try:
        archive = zipfile.ZipFile(root)
        entries = sorted(archive.infolist(), key=lambda entry: entry.filename)
        names = [_decode_member_name(entry) for entry in entries]
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
        raise InputError(
            f"Expected a complete zip archive at {root}; got the error: {error}"
        ) from error
    for entry, (name, is_unicode) in zip(entries, names, strict=True):
        parts = PurePosixPath(name.lstrip("/")).parts
        if parts and all(map(is_user_entry, parts)):
            read = None if name.endswith("/") else partial(_read_member, archive, entry)
            yield parts, read, is_unicode


def list_files(root: Path) -> Iterator[File]:
    """Returns the files in a zip or under a directory, excluding system and tool files."""
    if root.is_dir():
        return (
            make_file(directory / name)
            for directory, names in _walk_directory(root)
            for name in names
        )
    archive_path, members = PurePosixPath(root.as_posix()), list(_iterate_zip_members(root))
    if legacy_names := ["/".join(parts) for parts, _, is_unicode in members if not is_unicode]:
        logging.warning(
            "%s has names that are not Unicode; read them as %s, such as %r. If that is wrong, "
            "extract the archive and pass the directory.",
            *(root, _DOS_ENCODING, legacy_names[0]),
        )
    return (
        File(str(archive_path.joinpath(*parts)), root, read) for parts, read, _ in members if read
    )


def list_directories(root: Path) -> list[tuple[str, ...]]:
    """Returns the components of each directory that `list_files` visits, relative to `root`."""
    if root.is_dir():
        return [directory.relative_to(root).parts for directory, _ in _walk_directory(root)]
    directories = {parts[:-1] if read else parts for parts, read, _ in _iterate_zip_members(root)}
    return sorted({parts[:depth] for parts in directories for depth in range(len(parts) + 1)})


def list_source_paths(roots: Iterable[Path]) -> Iterator[Path]:
    """Yields the files on disk on which the contents of `roots` depend."""
    for root in roots:
        yield from (file.source for file in list_files(root)) if root.is_dir() else [root]


def _deduplicate_files(files: list[File]) -> list[File]:
    if len(files) == 1:
        return files
    return list({hashlib.sha256(file.read()).digest(): file for file in files}.values())


def group_by_class(
    files: Iterable[File], get_class_name: Callable[[PurePosixPath], str]
) -> dict[str, list[File]]:
    """Groups files by class, in name order. Files with equal names and bytes count once."""
    files_by_class: dict[str, dict[str, list[File]]] = {}
    for file in files:
        files_by_class.setdefault(get_class_name(file.path), {}).setdefault(
            file.path.name, []
        ).append(file)
    return {
        class_name: [
            file
            for name in sorted(files_by_name)
            for file in _deduplicate_files(files_by_name[name])
        ]
        for class_name, files_by_name in sorted(files_by_class.items())
    }


def locate_dataset(
    name: str,
    data_dir: str | Path | None,
    find_sources: Callable[[Path], list[Path]],
    setup_instructions: str,
) -> list[Path]:
    """Returns the first nonempty result of `find_sources` over the data directories.

    Each data directory's subdirectory `name` is searched before the directory itself. An explicit
    `data_dir` is the only data directory, and must contain the data set. Otherwise they are
    `$METAJAX_DATA` and the cache, and the result may be empty.
    """
    if data_dir and not Path(data_dir).expanduser().is_dir():
        raise InputError(f"Expected data_dir to be an existing directory; got {str(data_dir)!r}.")
    roots = [data_dir] if data_dir else [os.environ.get("METAJAX_DATA"), get_cache_directory()]
    for root in filter(None, roots):
        for directory in (Path(root).expanduser() / name, Path(root).expanduser()):
            if directory.is_dir() and (sources := find_sources(directory)):
                return sources
    if data_dir:
        raise InputError(
            f"Expected the {name} data set in data_dir={data_dir}; found none. {setup_instructions}"
        )
    return []


def download_file(name: str, url: str, sha256: str, setup_instructions: str) -> Path:
    """Downloads `url` into the cache atomically, verifies `sha256`, and returns the path."""
    import pooch

    file_name = url.rsplit("/")[-1]
    source = pooch.Pooch(
        get_cache_directory() / name,
        base_url="",
        registry={file_name: sha256},
        urls={file_name: url},
        retry_if_failed=_DOWNLOAD_RETRY_COUNT,
    )
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        path = source.fetch(file_name, downloader=downloader)
    except (OSError, ValueError) as error:
        cause = (
            f"checksum mismatch; expected SHA-256 {sha256}"
            if "SHA256" in str(error)
            else type(error).__name__
        )
        raise InputError(f"Could not download {url} ({cause}). {setup_instructions}") from error
    return Path(path)
