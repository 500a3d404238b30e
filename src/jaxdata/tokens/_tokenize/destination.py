"""The output folder: whether a run may start or continue in it, and what it may replace there."""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator

import filelock

from jaxdata._files.access import is_url
from jaxdata._files.atomic import writing
from jaxdata._files.destinations import new_file
from jaxdata._files.paths import is_folder, list_folder
from jaxdata.errors import DataError, warn
from jaxdata.tokens._formats.manifest import (
    MANIFEST_NAME,
    SHARD_NAME,
    Manifest,
    read_manifests,
    stored_files,
)
from jaxdata.tokens._formats.shard import damaged


@contextlib.contextmanager
def lock_for_writing(folder: str, wanted: Manifest) -> Iterator[Manifest]:
    """Locks one part of the folder, and yields its stored manifest, or `wanted` for a new run."""
    if is_url(folder):
        raise DataError(f"{folder} is remote. Tokenize into a local folder, and then upload it.")
    if os.path.lexists(folder) and not is_folder(folder):
        raise DataError(f"{folder} is a file. The last argument must be a folder to write to.")
    with writing(folder):
        os.makedirs(folder, exist_ok=True)
    _stored(folder, wanted)  # Checked first, so as to leave no lock file in a wrong folder.
    lock_path = os.path.join(folder, f".{wanted.prefix}.lock")
    with writing(folder):
        try:
            held = filelock.FileLock(lock_path).acquire(blocking=False)
        except filelock.Timeout:
            raise DataError(
                f"Another process is writing {wanted.file_name} in {folder}. Wait for it, or give "
                "each process its own --shard I/N."
            ) from None
    with held:
        manifest = _stored(folder, wanted) or wanted
        if not manifest.finished:
            _warn_of_older_rules(folder)
        for shard in manifest.shards:
            stored_files(folder, shard)
        if manifest is wanted:
            save(folder, manifest)
        if not manifest.finished:
            # An older manifest lacks `vocabulary`. The fingerprints match, so ours applies to it.
            manifest.tokenizer = wanted.tokenizer | {"name": manifest.tokenizer["name"]}
            _remove_leftovers(folder, manifest)
        yield manifest
        with contextlib.suppress(OSError):
            os.remove(lock_path)


def _warn_of_older_rules(folder: str) -> None:
    """Warns if the first release began the run. Only its manifests lack `vocabulary`."""
    begun = (each for each in read_manifests(list_folder(folder)) if each.shards)
    if any(each.kind != "documents" and "vocabulary" not in each.tokenizer for each in begun):
        warn(
            f"{folder} was begun by an earlier jaxdata, which read some records in another way: "
            "tool calls, turns with a loss_mask, pairs with no 'prompt', and the stop tokens of "
            "some templates. If the input has those, tokenize it again into an empty folder."
        )


def save(folder: str, manifest: Manifest) -> None:
    with new_file(os.path.join(folder, manifest.file_name), overwrite=True) as stream:
        stream.write(manifest.to_bytes())


def verify(folder: str, manifest: Manifest) -> None:
    for shard in manifest.shards:
        for suffix, file in stored_files(folder, shard).items():
            with file.opened() as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
            if digest != shard.files[suffix]["sha256"]:
                raise damaged(file, "its SHA-256 is not the manifest's")


def different_run_error(folder: str, difference: str) -> DataError:
    return DataError(
        f"{folder} holds a corpus that was made with another {difference}. Continue it as it was "
        "begun, or write to an empty folder."
    )


def _stored(folder: str, wanted: Manifest) -> Manifest | None:
    """This part's manifest, if it records any work. Refuses a folder that holds another run."""
    paths = list_folder(folder)
    manifests = read_manifests(paths)
    begun = [manifest for manifest in manifests if manifest.shards or manifest.finished]
    own = next((manifest for manifest in begun if manifest.prefix == wanted.prefix), None)
    for manifest in manifests:
        # A run that failed before its first shard may be tried again in another way.
        if manifest not in begun and manifest.parts == wanted.parts:
            continue
        # What this part has read is compared later. The rest of the input may have been fixed.
        compared = dataclasses.replace(manifest, input=wanted.input) if own else manifest
        difference = compared.difference(wanted)
        if difference == "input" and manifest.parts > 1:
            raise DataError(
                f"{different_run_error(folder, difference)} If the input was only fixed, first run "
                f"--shard {manifest.part}/{manifest.parts} again."
            )
        if difference:
            raise different_run_error(folder, difference)
    if all(manifest.prefix != wanted.prefix for manifest in manifests):
        for name in map(os.path.basename, paths):
            match = SHARD_NAME.fullmatch(name) or MANIFEST_NAME.fullmatch(name)
            of_sibling = match and match["parts"] and match["prefix"] != wanted.prefix
            # Once another part has begun, the folder is ours, and may hold a job's log too.
            if not of_sibling and (match or not manifests):
                raise DataError(
                    f"{folder} already holds other files, such as {name}. Write to a new or "
                    "empty folder."
                )
    return own


def _remove_leftovers(folder: str, manifest: Manifest) -> None:
    """Deletes the files that a killed run had half written, or not yet listed in the manifest."""
    prefix = re.escape(manifest.prefix)
    partial = rf"\.{prefix}(-[0-9]{{5,}}\.\w+|\.manifest\.json)\.[0-9a-f]+\.partial"
    unlisted = rf"{prefix}-{len(manifest.shards):05}\.(bin|idx|loss)"
    for name in os.listdir(folder):
        if re.fullmatch(f"{partial}|{unlisted}", name):
            os.remove(os.path.join(folder, name))
