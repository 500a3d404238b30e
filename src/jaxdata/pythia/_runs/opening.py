"""Tells the kinds of runs apart."""

import os
from collections.abc import Mapping
from typing import Any

from jaxdata._files.access import Access, is_url
from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.paths import Paths, as_path, is_folder, is_glob
from jaxdata._files.trees import open_tree
from jaxdata.errors import DataError
from jaxdata.pythia._recording.format import recordings_in
from jaxdata.pythia._runs.pico import PicoRun, pico_files, pico_folders
from jaxdata.pythia._runs.published import PublishedRun, is_published
from jaxdata.pythia._runs.recorded import RecordedRun
from jaxdata.pythia._runs.revisions import HubRun
from jaxdata.pythia._runs.saved import CheckpointRun, saved_run
from jaxdata.pythia._runs.store import RunStore


def open_store(
    where: Paths | Mapping[Any, Any],
    access: Access,
    *,
    key: str | None,
    split: str | None,
    holds: str | None,
    download: bool,
    needs_checkpoints: bool,
) -> RunStore:
    store: RunStore | None = None
    whole = needs_checkpoints or key is not None
    if isinstance(where, str) and is_hub_id(where):
        store = HubRun(where, key, access, download)
    elif isinstance(where, str | os.PathLike):
        store = _in_folder(as_path(where), access, key, split, whole)
    if store is not None and holds is not None:
        raise DataError(f"{store.name} already says what it holds. Give kind instead of holds.")
    store = store or saved_run(where, key, access, holds)
    if split is not None and not isinstance(store, PicoRun):
        raise DataError(f"split is for pico-train runs, and {store.name} is not one. Omit it.")
    if needs_checkpoints and store.usual_kind != "weights":
        raise DataError(f"{store.name} holds {store.usual_kind}, not weights. Leave out model.")
    if whole and not isinstance(store, CheckpointRun):
        raise DataError(
            f"{store.name} holds chosen layers, not whole checkpoints. Leave out model and key."
        )
    return store


def _in_folder(
    path: str, access: Access, key: str | None, split: str | None, whole: bool
) -> RunStore | None:
    """Opens a folder that has a special layout, or returns None for ordinary checkpoints.

    A pico-train run also has ordinary checkpoints, which are opened if `whole` is true.
    """
    if is_url(path) and is_glob(path):
        return None
    if not is_folder(path, access):
        if not (is_glob(path) or is_url(path) or os.path.lexists(path)):
            raise DataError(
                f"{path} does not exist. Give a folder, a glob, or a hub id as owner/name."
            )
        return None
    tree = open_tree(path, None, access, download=False)
    names = tree.names("")
    if (recordings := recordings_in(tree, names)).latest:
        return RecordedRun(tree, recordings)
    if is_published(tree, names):
        return PublishedRun(tree)
    if not (files := pico_files(tree, steps := pico_folders(tree, names))):
        return None
    if not whole:
        return PicoRun(tree, files, split)
    return CheckpointRun(
        tree.name, {step: f"{tree.name}/{steps[step]}" for step in steps}, key, access
    )
