"""pico-train's runs: `checkpoints/step_{N}/learning_dynamics/{split}_{kind}.pt`."""

import re

from jaxdata._files.trees import Tree
from jaxdata._tensors.formats import format_of
from jaxdata._tensors.state_dict import state_dict_in
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError
from jaxdata.pythia._runs.choosing import Key, listed
from jaxdata.pythia._runs.steps import numbered
from jaxdata.pythia._runs.store import FileStore, StepTensors

_FILE = re.compile(r"(.+)_(weights|activations|gradients)\.pt")


def pico_folders(tree: Tree, names: list[str]) -> dict[int, str]:
    """Returns each step's folder, given the names in a run's folder or in its `checkpoints`."""
    parent = "checkpoints/" if "checkpoints" in names else ""
    steps = numbered(tree.names("checkpoints") if parent else names, "step_")
    return {step: parent + name for step, name in steps.items()}


def pico_files(tree: Tree, steps: dict[int, str]) -> dict[str, dict[tuple[str, int], str]]:
    """Returns the paths by split, then by kind and step. It is empty for other kinds of run."""
    folders = {step: f"{folder}/learning_dynamics" for step, folder in steps.items()}
    listings = map_waiting(tree.names, list(folders.values()), remote=tree.is_remote)
    found: dict[str, dict[tuple[str, int], str]] = {}
    for (step, folder), files in zip(folders.items(), listings, strict=True):
        for file in filter(None, map(_FILE.fullmatch, files)):
            if not file[0].startswith("."):
                found.setdefault(file[1], {})[file[2], step] = f"{folder}/{file[0]}"
    return found


class PicoRun(FileStore):
    other_kinds = "Choose another split, or give run a Flax model, a batch and a loss."

    def __init__(
        self, tree: Tree, files: dict[str, dict[tuple[str, int], str]], split: str | None
    ) -> None:
        super().__init__(tree)
        split = split or (next(iter(files)) if len(files) == 1 else "train")
        if split not in files:
            raise DataError(
                f"{tree.name} has no split {split!r}. Choose among: {listed(sorted(files))}."
            )
        self._found = files[split]
        self.kinds = {kind for kind, _ in self._found}

    def _paths_at(self, kind: str, steps: set[int] | None) -> dict[Key, str]:
        return {
            Key(step, step if stored == "gradients" else None): path
            for (stored, step), path in self._found.items()
            if kind.startswith(stored)
        }

    def open(self, kind: str, key: Key) -> StepTensors:
        saved = format_of(file := self.file(kind, key)).read(file)
        return StepTensors(file.path, state_dict_in(saved.tree, file.path, ""), "torch")
