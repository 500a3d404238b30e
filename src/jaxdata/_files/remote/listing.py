"""What is at a URL: a file, a folder, or the matches of a glob."""

import collections
import dataclasses
import fnmatch
import os
import urllib.parse
from collections.abc import Callable
from typing import Any

from jaxdata._files.access import Access, is_bucket, is_http
from jaxdata._files.file import File
from jaxdata._files.hub.file_system import is_in_repository, pinned_hub
from jaxdata._files.remote.clients import AccessDenied, call_client, file_system, status_of
from jaxdata._files.remote.ranged import RemoteFile
from jaxdata._files.remote.retries import TransientError
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, warn

_FEWEST_WORTH_A_LISTING = 4


def find(url: str, access: Access, *, optional: bool = False) -> File | None:
    def describe(system: Any) -> Any:
        info = system.info(url)
        if optional and is_http(url) and info["type"] != "file":
            # It may be the page of a temporary error.
            raise TransientError("the server sent a web page")
        return info

    folder, _, name = url.rpartition("/")
    # The clients take what follows a ? or a # for the version of an object.
    if name and not set(url) & set("?#") and (listed := _listed(folder, access)) is not None:
        if name not in listed:
            return None
        if listed[name].get("ETag") or listed[name].get("generation"):
            return _file(url, listed[name], access)
    info = _ask(url, access, describe, optional=optional)
    return None if info is None or info["type"] != "file" else _file(url, info, access)


def _listed(folder: str, access: Access) -> dict[str, dict[str, Any]] | None:
    lookups = access.lookups
    return lookups.files_in(folder) if lookups else None


def files_below(url: str, access: Access) -> dict[str, File] | None:
    """Every file below a folder by its path from there, or None where it cannot be listed."""
    if is_http(url):  # Index pages are optional, and give no versions.
        return None
    try:
        found = _ask(url, access, lambda system: system.find(url, detail=True)) or {}
    except AccessDenied:
        return None
    top = _system(url, access)._strip_protocol(url).rstrip("/") + "/"
    below = {name.removeprefix(top): info for name, info in found.items() if name.startswith(top)}
    return {
        name: _file(f"{url}/{name}", info, access)
        for name, info in below.items()
        if info["type"] == "file" and os.path.basename(name)  # Not a folder's placeholder.
    }


def _file(url: str, info: dict[str, Any], access: Access) -> File:
    if is_in_repository(url):
        return pinned_hub(access).file(url, info, access)
    stamps = (info.get(key) for key in ("ETag", "generation", "mtime", "created"))
    stamp = str(next(filter(None, stamps), "")).removeprefix("W/")
    if access.cache_bytes and not stamp:
        warn(f"{os.path.dirname(url)} gives no ETag or date to tell a change by, so is not cached.")
        access = dataclasses.replace(access, cache_bytes=0)
    return RemoteFile(url, info["size"], stamp, access, modified=info.get("Last-Modified", ""))


def is_folder(url: str, access: Access) -> bool:
    info = _ask(url, access, lambda system: system.info(url))
    return info is not None and info["type"] == "directory"


def list_folder(url: str, access: Access) -> list[str]:
    if (listed := _listed(url, access)) is not None:
        return _files(url, list(listed.values()))
    entries = _ask(url, access, lambda system: system.ls(url, detail=True)) or []
    if entries and is_bucket(url) and (lookups := access.lookups):
        lookups.add_folder(url, entries)
    return _files(url, entries)


def list_names(url: str, access: Access) -> list[str]:
    """The names of the files and the folders in a folder."""
    listed = _ask(
        url + "/" * is_http(url), access, lambda system: system.ls(url + "/", detail=False)
    )
    return sorted({os.path.basename(each.rstrip("/")) for each in listed or ()})


def list_entries(url: str, access: Access) -> list[tuple[str, bool]]:
    """The name of each entry of a folder, and whether it is a folder."""
    listed = _ask(
        url + "/" * is_http(url), access, lambda system: system.ls(url + "/", detail=True)
    )
    found = {}
    for entry in listed or ():
        name, is_folder = os.path.basename(entry["name"].rstrip("/")), entry["type"] == "directory"
        if is_http(url):  # An index page need not mark its folders, and may link to itself.
            name, is_folder = urllib.parse.unquote(name), is_folder or not os.path.splitext(name)[1]
        is_itself = _without_protocol(entry["name"].rstrip("/")) == _without_protocol(url)
        if not is_itself and not name.startswith("?"):
            found[name] = is_folder
    return list(found.items())


def _without_protocol(url: str) -> str:
    return url.split("://")[-1].lstrip("/")


def match_glob(url: str, access: Access) -> list[str]:
    if is_http(url):  # fsspec's own glob skips a listing that fails.
        folder, _, pattern = url.rpartition("/")
        if "*" in folder or "**" in pattern:
            raise DataError(f"{url}: over HTTP, only the file's name can be a pattern.")
        listed = list_folder(folder + "/", access)
        return [path for path in listed if fnmatch.fnmatchcase(os.path.basename(path), pattern)]
    matches = _ask(url, access, lambda system: system.glob(url, detail=True)) or {}
    paths = _files(url, [info | {"name": name} for name, info in matches.items()])
    if access.lookups and is_bucket(url):
        # One listing of a folder saves several requests for each match and its sidecars.
        counts = collections.Counter(map(os.path.dirname, paths))
        folders = [each for each, count in counts.items() if count >= _FEWEST_WORTH_A_LISTING]
        map_waiting(lambda folder: list_folder(folder, access), folders, remote=True)
    return paths


def match_folders(url: str, access: Access) -> list[str]:
    """The folders that match a glob."""
    if is_http(url):
        folder, _, pattern = url.rpartition("/")
        names = [name for name, is_folder in list_entries(folder, access) if is_folder]
        return [f"{folder}/{name}" for name in names if fnmatch.fnmatchcase(name, pattern)]
    matches = _ask(url, access, lambda system: system.glob(url, detail=True)) or {}
    entries = [info | {"name": name.rstrip("/")} for name, info in matches.items()]
    return _files(url, entries, "directory")


def _files(url: str, entries: list[dict[str, Any]], kind: str = "file") -> list[str]:
    protocol = url.partition("://")[0]
    names = {entry["name"] for entry in entries if entry["type"] == kind}
    return [
        name if "://" in name else f"{protocol}://{name}"
        for name in names
        if os.path.basename(name)[:1] not in ("", ".")
    ]


def _system(url: str, access: Access) -> Any:
    return pinned_hub(access) if is_in_repository(url) else file_system(url, access)


def _ask(
    url: str, access: Access, question: Callable[[Any], Any], *, optional: bool = False
) -> Any:
    """The file system's answer about a path, or None if there is nothing at it."""
    system = _system(url, access)

    def request() -> Any:
        system.invalidate_cache(system._strip_protocol(url))  # It would keep listings for ever.
        return question(system)

    try:
        return call_client(url, request)
    except FileNotFoundError:
        return None
    except AccessDenied as error:
        # A bucket that may be read but not listed answers 403 for a file that is not there.
        if optional and is_bucket(url):
            raise AccessDenied(
                f"jaxdata cannot tell whether {os.path.dirname(url)} has the optional file "
                f"{os.path.basename(url)}, because a bucket reports a missing file only to an "
                f"account that may list it. {error}"
            ) from error.__cause__
        if not (optional and is_http(url) and status_of(error.__cause__) == 403):
            raise
    warn(
        f"{os.path.dirname(url)} answers 403 for files that may be beside the data, such as an "
        "index. They are taken to be absent; if they exist, make them readable."
    )
    return None
