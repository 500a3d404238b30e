"""The stored format of recordings.

Each `Recorder` that records anything makes a folder `start_{n}`, with a `recording.json` and one
safetensors file for each step and kind. No file is ever replaced. A run that resumes from an older
checkpoint repeats some steps, so each start supersedes the earlier recordings of its first step and
of all later steps.
"""

import re
from typing import NamedTuple, TypedDict

from jaxdata._files.decoding import read_json
from jaxdata._files.trees import Tree
from jaxdata._util.parsing import check_version, parsing, validated
from jaxdata.pythia._runs.choosing import Key
from jaxdata.pythia._runs.steps import numbered

VERSION = 1
VERSION_NOTE = "jaxdata.recording"
"""The key under which each safetensors file has the version in its metadata."""
ABOUT = "recording.json"
KIND = "a recording"
_FILE = re.compile(
    r"step_([0-9]{1,18})\.(?:(weights|activations)|gradients_([0-9]{1,18}))\.safetensors"
)


class About(TypedDict):
    version: int
    first_step: int
    layers: list[str]
    batch: str | None
    """The fingerprint of the batch that activations are computed on."""
    positions: str


class Recordings(NamedTuple):
    paths: dict[tuple[str, Key], str]
    """The file of each kind and key. Superseded recordings are left out."""
    latest: About | None
    next_folder: str


def file_name(kind: str, key: Key) -> str:
    suffix = "" if key.gradient_step is None else f"_{key.gradient_step}"
    return f"step_{key.step}.{kind}{suffix}.safetensors"


def before(paths: dict[tuple[str, Key], str], step: int) -> dict[tuple[str, Key], str]:
    """Returns the recordings that remain valid when a run starts again at `step`."""
    return {
        (kind, key): path
        for (kind, key), path in paths.items()
        if max(key.step, key.gradient_step or 0) < step
    }


def recordings_in(tree: Tree, names: list[str]) -> Recordings:
    """Finds the recordings in a tree, given the `names` at its top."""
    starts = numbered(names, "start_")
    paths: dict[tuple[str, Key], str] = {}
    latest: About | None = None
    for folder in starts.values():
        files = tree.names(folder)
        found = {
            (each[2] or "gradients", Key(int(each[1]), int(each[3]) if each[3] else None)): each[0]
            for each in filter(None, map(_FILE.fullmatch, files))
        }
        if not found and ABOUT not in files:  # It was killed before it wrote anything.
            continue
        with parsing((file := tree.file(f"{folder}/{ABOUT}")).path, KIND):
            content = read_json(file, dict[str, object])
            check_version(file.path, content.get("version"), VERSION)
            latest = about = validated(content, About)
        paths = before(paths, about["first_step"])
        paths |= {place: f"{folder}/{name}" for place, name in found.items()}
    return Recordings(paths, latest, f"start_{max(starts, default=-1) + 1}")
