"""Looks up one file by its path or URL."""

import glob
import os
import stat
from collections.abc import Sequence

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_url
from jaxdata._files.file import File, unreadable
from jaxdata._files.remote import listing
from jaxdata._util.fingerprint import spread
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError


def find_file(path: str, access: Access = DEFAULT_ACCESS, *, optional: bool = False) -> File | None:
    """The file at a path or URL, or None if there is none.

    Give `optional` for a file that need not exist, such as an index beside the data. A web
    server's 403 then counts as its absence.
    """
    if is_url(path):
        return listing.find(path, access, optional=optional)
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise DataError(
                f"{path} is a link to {os.readlink(path)}, which does not exist. "
                "Restore its target, or remove the link."
            ) from None
        return None
    except ValueError:  # No file's name has a NUL or a lone surrogate.
        return None
    except OSError as error:
        raise unreadable(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        return None
    inode = status.st_ino, status.st_ctime_ns
    return File(os.path.abspath(path), status.st_size, str(status.st_mtime_ns), access, inode=inode)


def find_sidecar(file: File, path: str) -> File | None:
    """A file that may be beside another, such as its index. It is reached in the same way."""
    return find_file(path, file.access, optional=True)


def files_below(folder: str, access: Access) -> dict[str, File] | None:
    """Every file below a folder, hidden ones too, by its path from there.

    None if a server does not list the folder.
    """
    if is_url(folder):
        return listing.files_below(folder, access)
    paths = glob.iglob("**", root_dir=folder, recursive=True, include_hidden=True)
    return {path: file for path in paths if (file := find_file(f"{folder}/{path}", access))}


def read_whole(path: str, access: Access = DEFAULT_ACCESS) -> bytes:
    """A small file that is known to exist, such as one that a listing gave."""
    if not is_url(path):
        try:
            with open(path, "rb", buffering=0) as stream:
                return stream.read(os.fstat(stream.fileno()).st_size)
        except OSError as error:
            raise unreadable(path, error) from error
    if (file := find_file(path, access)) is None:
        raise DataError(f"{path} is gone since it was listed. Restore it.")
    return bytes(file.read())


def sampled_bytes(files: Sequence[File]) -> list[object]:
    """For a fingerprint: each file's size, and a few blocks of up to 32 of them."""

    def blocks(number: int) -> list[bytearray]:
        return [files[number].read(at, 1024) for at in spread(files[number].size, 5).tolist()]

    sampled = map_waiting(blocks, spread(len(files), 32).tolist(), remote=files[0].is_remote)
    return [[file.size for file in files], sampled]
