"""Read the files that users give, and write files so that a reader sees a whole one or none."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pytest_gpuflaky.support import InputError
from pytest_gpuflaky.support.text import decode_text


def read_input(path: Path, max_bytes: int, too_large: str) -> str:
    """The file's text, with its line endings as they are. Raises InputError; `too_large` is its message."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > max_bytes:
        raise InputError(too_large)
    return decode_text(content, str(path))


def refuse_to_replace(output: Path, inputs: Iterable[Path]) -> None:
    """Raises InputError if `output` is one of `inputs`, under any name."""
    if not os.path.isfile(output):
        return
    if any(os.path.isfile(source) and output.samefile(source) for source in inputs):
        raise InputError(f"{output} is one of the files that are read. Give the output another name.")


def write_output(path: Path, content: bytes, inputs: Iterable[Path] = ()) -> None:
    """Write a file that the user has named, unless it is one of `inputs`. Raises InputError."""
    refuse_to_replace(path, inputs)
    try:
        write_file(path, content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def write_file(path: Path, content: bytes, durable: bool = False) -> None:
    """Make or replace a file, and its folders. If this raises OSError, the old file is whole.

    A link is followed, and the old file's permissions stay. A `durable` file also survives a power cut.
    """
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    if is_descriptor or (path.exists() and not path.is_file()):
        # Whoever holds the other end of a pipe, or has redirected /dev/stdout, would not see a new file.
        with path.open("ab") as stream:
            stream.write(content)
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:200]}.{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            _copy_permissions(target, draft)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        _sync_folder(target.parent)


def _copy_permissions(target: Path, draft: Path) -> None:
    try:
        old = target.stat()
    except FileNotFoundError:
        return
    # Only root may keep the owner, but any member may keep the group.
    if hasattr(os, "chown"):
        for owner in (-1, old.st_uid):
            with suppress(OSError):
                os.chown(draft, owner, old.st_gid)
    with suppress(OSError):  # Some network file systems have no modes.
        draft.chmod(stat.S_IMODE(old.st_mode))


def _sync_folder(folder: Path) -> None:
    """A rename is durable once its folder is."""
    with suppress(OSError):  # Windows cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
