"""The Orbax checkpoints that `Metrics.convert` writes, one for each step.

Tensors alone do not say whether they are weights, activations or gradients. So that goes into
Orbax's custom metadata, under `jaxdata.run`. The first release wrote no such note.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from jaxdata._files.access import DEFAULT_ACCESS
from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.orbax.reader import MARKER
from jaxdata._tensors.orbax.writer import write_orbax
from jaxdata._util.parsing import check_version, parsing, validated
from jaxdata._util.progress import Progress
from jaxdata.checkpoints._shared import layout_by_names
from jaxdata.pythia._runs.store import StepTensors

VERSION = 1
OWN_OUTPUT = "._output"
"""Ends the name of a module's activation if modules inside it have activations too."""
_UNDER_A_GRADIENT_STEP = re.compile(r"([0-9]{1,18})\.(.+)", re.DOTALL)


class RunNote(TypedDict):
    version: int
    kind: Literal["weights", "activations", "gradients"]
    layout: Literal["torch", "flax"]
    num_heads: Annotated[int, msgspec.Meta(ge=1)] | None


def write_step(
    tensors: Mapping[str, Lazy],
    folder: str,
    kind: str,
    source: StepTensors,
    overwrite: bool,
    progress: Progress,
) -> None:
    note = {"version": VERSION, "kind": kind.removesuffix("_mini")}
    note |= {"layout": source.layout, "num_heads": source.num_heads}
    notes = {"layout": layout_by_names(tensors), "run": note}
    write_orbax(tensors, folder, notes, overwrite, DEFAULT_ACCESS, progress=progress)


def note_in(file: File | None) -> RunNote | None:
    """The note of the checkpoint that starts at this file, if `convert` wrote one."""
    if file is None or file.name != MARKER:
        return None
    with parsing(file.path, "an Orbax checkpoint"):
        found = read_json(file, dict[str, Any])
        for key in "custom_metadata", "jaxdata", "run":
            found = validated(found.get(key) or {}, dict[str, Any])
        if not found:
            return None
        check_version(file.path, found.get("version"), VERSION)
        return validated(found, RunNote)


def by_gradient_step(tensors: Mapping[str, Lazy]) -> dict[int, dict[str, Lazy]]:
    """Splits names such as `100.fc.kernel`. It is empty unless all names have that form."""
    found: dict[int, dict[str, Lazy]] = {}
    for name, tensor in tensors.items():
        if not (parts := _UNDER_A_GRADIENT_STEP.fullmatch(name)):
            return {}
        found.setdefault(int(parts[1]), {})[parts[2]] = tensor
    return found
