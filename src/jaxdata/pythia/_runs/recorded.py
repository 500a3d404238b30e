"""The runs that `Recorder` writes."""

from jaxdata._files.trees import Tree
from jaxdata._tensors import safetensors
from jaxdata._util.parsing import check_version
from jaxdata.errors import DataError
from jaxdata.pythia._recording.format import KIND, VERSION, VERSION_NOTE, Recordings
from jaxdata.pythia._runs.choosing import Key
from jaxdata.pythia._runs.store import FileStore, StepTensors


class RecordedRun(FileStore):
    other_kinds = (
        "A Recorder needs a batch for activations, and a loss or the loop's own gradients for "
        "gradients."
    )

    def __init__(self, tree: Tree, recordings: Recordings) -> None:
        super().__init__(tree)
        if not recordings.paths:
            raise DataError(f"{tree.name} has no finished recording yet. Wait for the first.")
        self._found = recordings.paths
        self.kinds = {kind for kind, _ in self._found}

    def _paths_at(self, kind: str, steps: set[int] | None) -> dict[Key, str]:
        return {key: path for (stored, key), path in self._found.items() if kind.startswith(stored)}

    def open(self, kind: str, key: Key) -> StepTensors:
        tensors, notes = safetensors.read_with_notes(file := self.file(kind, key), KIND)
        if VERSION_NOTE not in notes or not tensors:
            raise DataError(f"{file.path} was not written by a Recorder. Move it elsewhere.")
        check_version(file.path, notes[VERSION_NOTE], str(VERSION))
        return StepTensors(file.path, tensors, "flax")
