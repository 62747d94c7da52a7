"""Lists a folder on this machine, and follows its links, as the hub's cache consists of them."""

import re
from collections.abc import Iterator
from pathlib import Path

from omni_sm_serve.adapters.files import read_header
from omni_sm_serve.errors import quoted
from omni_sm_serve.packaging.files import File, PackagingError, Source

_SNAPSHOT = re.compile(r".*/models--(.+)--([^/]+)/snapshots/[^/]+")
_LFS_POINTER = b"version https://git-lfs"


def read_folder(folder: Path) -> Source:
    folder = folder.resolve()
    if folder.name.startswith("models--") and (folder / "snapshots").is_dir():
        raise PackagingError(f"{folder} is the hub's cache for a model. Name one of the folders in its snapshots/.")
    try:
        files = {path.relative_to(folder).as_posix(): local_file(path) for path in _walk(folder, (folder,))}
    except OSError as error:
        raise PackagingError(f"Could not read {error.filename}: {error.strerror}.") from None
    snapshot = _SNAPSHOT.fullmatch(folder.as_posix())
    return Source(str(folder), "/".join(snapshot.groups()) if snapshot else folder.name, files)


def local_file(path: Path) -> File:
    return File(str(path), path.stat().st_size if path.is_file() else 0, lambda: path.open("rb"))


def check_whole(path: Path) -> None:
    """Raises for what a clone without Git LFS or a broken download leaves, which would fail only on the endpoint."""
    if not str(path).isprintable():
        raise PackagingError(f"The name of {quoted(path, 300)} cannot be a key in S3. Rename it.")
    if not path.is_file():
        raise PackagingError(f"{path} is a broken link, or not a regular file.")
    with local_file(path).open() as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise PackagingError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in that folder.")
    try:
        if path.suffix == ".safetensors":
            read_header(path)
    except ValueError as error:
        raise PackagingError(f"In {path.parent}, {error}.") from None


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yields the files. A hidden folder, which may be as large as the model, is yielded in place of its files."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or not path.is_dir():
            yield path
        elif any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
            raise PackagingError(f"{path} is a link to a folder that contains it. Remove the link.")
        else:
            yield from _walk(path, (*ancestors, path.resolve()))
