"""Records a training run as it goes."""

import collections
import contextlib
import itertools
import json
import operator
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdata._files.access import access_with, is_url
from jaxdata._files.atomic import writing
from jaxdata._files.destinations import new_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._files.trees import open_tree
from jaxdata._tensors import safetensors
from jaxdata._tensors.given import is_tensor
from jaxdata._tensors.lazy import InMemory
from jaxdata._util.fingerprint import fingerprint
from jaxdata.errors import DataError, warn, whole_number
from jaxdata.pythia._measures.shapes import warn_of_channels
from jaxdata.pythia._recording import format
from jaxdata.pythia._recording.probe import Loss, Probe, pooled
from jaxdata.pythia._runs.choosing import Key, Layers, Steps, as_globs, chosen_steps


class Recorder:
    """Records weights, activations and gradients from a training loop, for `run` to open.

    Use it in a `with` block, which waits for the last recording to be written. With several hosts,
    each makes a `Recorder` and calls `record` at the same steps, and only the first host writes.

    Args:
        folder: The folder to write to, which may be in a bucket. If it already has recordings, the
            run is taken to have resumed. Those from the new first step onwards are then ignored,
            but not deleted.
        layers: A glob of the modules or parameters to record, or a list of globs. By default, all
            are recorded.
        every: Records each step that is a multiple of this number. `"doubling"` records steps 0, 1,
            2, 4 and so on.
        steps: Steps to record, besides those of `every`. If neither is given, every call of
            `record` records.
        batch: Fixed inputs, on which a Flax model's activations are computed. They are an array, a
            tuple of arguments or a dict of keywords for the model. With a `loss`, they are whatever
            that takes.
        loss: A function of `(model, batch)` that returns one number, or a tuple that starts with
            it. Its gradients are recorded, unless `record` is given those of the training step.
        num_gradient_steps: How many consecutive steps have their gradients recorded, from each
            recorded step. `gradient_similarity` needs at least two.
        positions: Which tokens or pixels of each activation to keep: `"all"`, the `"last"`, or
            their `"mean"`.
        storage_options: Options for fsspec, such as credentials, if `folder` is a URL.
    """

    def __init__(
        self,
        folder: PathLike,
        layers: Layers = None,
        *,
        every: int | Literal["doubling"] | None = None,
        steps: Steps = None,
        batch: Any = None,
        loss: Loss | None = None,
        num_gradient_steps: int = 1,
        positions: Literal["all", "last", "mean"] = "all",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        path = as_path(folder)
        self.folder = path.rstrip("/") if is_url(path) else os.path.abspath(path)
        self._access = access_with(storage_options)
        self._probe = Probe(as_globs(layers), batch, loss, positions)
        self._is_due = _schedule(every, steps)
        self._gradient_steps = whole_number("num_gradient_steps", num_gradient_steps)
        self._last_step = -1
        self._recent: collections.deque[int] = collections.deque()
        """The recorded steps that may still get the gradients of later steps."""
        self._start: str | None = None
        self._writer: threading.Thread | None = None
        self._failures: list[BaseException] = []
        weakref.finalize(self, _report, self._failures)

    def record(
        self,
        step: int,
        model: Any,
        gradients: Any = None,
        *,
        activations: Mapping[str, Any] | None = None,
    ) -> bool:
        """Records the model if this step is one of the chosen ones. Call it outside `jit`.

        It returns once the values are copied to the host, and a thread then writes them. If that
        fails, the next call raises the error.

        Args:
            step: The training step, which must be higher at each call. Prefer a Python int, since
                reading a JAX one waits for the device.
            model: An NNX module, a pair of a Linen module and its variables, or a `TrainState`. If
                the recorder has no `batch`, it may also be a torch module or any tree of arrays.
            gradients: The gradients of the training step, as a tree like the parameters. They are
                recorded instead of those of `loss`.
            activations: A dict of your own activations by name, which are recorded instead of those
                of `batch`. Images must have their channels last, except in torch tensors, where
                they must come first.

        Returns:
            Whether anything was recorded at this step.
        """
        if type(step) is not int or step <= self._last_step:
            step = self._checked(step)
        if self._failures:
            self.wait()
        self._last_step = step
        if self._start is None:
            self._start = self._begin(step)
        owners = self._recent  # Each of these gets this step's gradients.
        while owners and owners[0] <= step - self._gradient_steps:
            owners.popleft()
        if self._is_due(step):
            owners.append(step)
        if not owners:
            return False
        self.wait()  # So that the host holds one recording at a time.
        probe, files = self._probe, {}
        if step in owners:
            files["weights", Key(step, None)] = self._copied(probe.weights(model))
            if activations is not None:
                files["activations", Key(step, None)] = self._copied(self._given(activations))
            elif probe.batch is not None:
                files["activations", Key(step, None)] = self._copied(probe.activations(model))
        if gradients is not None or probe.loss:
            copies = self._copied(
                probe.gradients(model, probe.batch)
                if gradients is None
                else probe.chosen("gradients", gradients, "The tree of gradients")
            )
            files |= {("gradients", Key(owner, step)): copies for owner in owners}
        if not files:
            return False
        if jax.process_index() == 0:
            # The thread is not a daemon, so a program finishes its last recording before exiting.
            self._writer = threading.Thread(target=self._write, args=[files], name="jaxdata")
            self._writer.start()
        return True

    def wait(self) -> None:
        """Waits until every recording is written, and raises the error if a write has failed."""
        if self._writer is not None:
            self._writer.join()
        if self._failures:
            raise self._failures.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def _checked(self, given: Any) -> int:
        if isinstance(given, jax.core.Tracer):
            raise DataError("record was called under jit. Call it in the loop around your step.")
        with contextlib.suppress(TypeError):
            given = given if isinstance(given, bool) else operator.index(given)
        if (step := whole_number("step", given, 0)) <= self._last_step:
            raise DataError(
                f"Step {step} comes after step {self._last_step}, and steps must rise. Count them "
                "across epochs. To go back to a checkpoint, make a new Recorder."
            )
        return step

    def _given(self, activations: Mapping[str, Any]) -> dict[str, Any]:
        """The user's own activations, with channels last and the chosen positions."""

        def channels_last(x: Any) -> Any:
            return x.movedim(1, -1) if is_tensor(x) and x.ndim > 3 else x

        given, positions = jax.tree.map(channels_last, dict(activations)), self._probe.positions
        chosen = _with_values(self._probe.chosen("activations", given, "activations"))
        if positions != "all":  # Afterwards, `analyze` could no longer tell.
            warn_of_channels({name: x.shape for name, x in chosen.items()}, "flax")
        return {name: pooled(x, positions) for name, x in chosen.items()}

    def _copied(self, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return self._probe.on_host(_with_values(arrays), keep=jax.process_index() == 0)

    def _begin(self, step: int) -> str:
        """Makes this start's folder, even if the step is not due, to supersede older steps."""
        about: format.About = {
            "version": format.VERSION,
            "first_step": step,
            "layers": self._probe.globs,
            "batch": self._probe.batch_fingerprint(),
            "positions": self._probe.positions,
        }
        _check_hosts_agree(about)
        start, earlier = ("", set()) if jax.process_index() else self._new_start(about)
        # After a resume, the last recordings before it may still wait for gradients.
        near = range(max(step - self._gradient_steps + 1, 0), step)
        is_recorded = np.array([each in earlier for each in near], np.int32)
        if near and jax.process_count() > 1:
            is_recorded = multihost_utils.broadcast_one_to_all(is_recorded)
        self._recent.extend(itertools.compress(near, is_recorded))
        return start

    def _new_start(self, about: format.About) -> tuple[str, set[int]]:
        """Makes the folder. Returns it, and the earlier recorded steps that stay in the run."""
        if not is_url(self.folder):
            with writing(self.folder):
                os.makedirs(self.folder, exist_ok=True)
        tree = open_tree(self.folder, None, self._access, download=False)
        found = format.recordings_in(tree, tree.names(""))
        step = about["first_step"]
        kept = {key.step for _, key in format.before(found.paths, step)}
        if found.latest and kept:
            self._check_same_choices(found.latest, about)
            if len(kept) == 1 and any(key.step >= step for _, key in found.paths):
                # A new run that counts from 1 looks just like a resume after step 0.
                warn(
                    f"This run starts at step {step}, so it is taken to resume the one in "
                    f"{self.folder}: it keeps that run's step {min(kept)}, and supersedes the "
                    f"rest. If it is a new run, remove {found.next_folder} there, and record into "
                    "a new folder."
                )
        elif found.paths:
            warn(
                f"This run starts at step {step}, so it supersedes all recordings in "
                f"{self.folder}. Their files are kept: to have them back, remove "
                f"{found.next_folder} there."
            )
        start = f"{self.folder}/{found.next_folder}"
        with new_file(f"{start}/{format.ABOUT}", overwrite=False, access=self._access) as stream:
            stream.write(json.dumps(about, indent=1).encode())
        return start, kept

    def _check_same_choices(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        for name in "layers", "batch", "positions":
            if old[name] != new[name]:
                was = "another batch" if name == "batch" else f"{name}={old[name]!r}"
                raise DataError(
                    f"{self.folder} was recorded with {was}, so new steps could not be compared "
                    f"with its own. Give the same {name} after a resume, or a new folder."
                )

    def _write(self, files: dict[tuple[str, Key], dict[str, np.ndarray]]) -> None:
        notes = {"format": "flax", format.VERSION_NOTE: str(format.VERSION)}
        try:
            for place in list(files):
                tensors = {name: InMemory(array) for name, array in files.pop(place).items()}
                path = f"{self._start}/{format.file_name(*place)}"
                with new_file(path, overwrite=False, access=self._access) as stream:
                    safetensors.write(tensors, stream, notes)
        except Exception as error:
            self._failures.append(error)


def _with_values(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    for name, array in arrays.items():
        if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise DataError(f"{name} has no values. Call record outside jit, on a real model.")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise DataError(
                f"{name} was donated to a step, and is gone. Record what that step returned."
            )
    return arrays


def _schedule(every: int | str | None, steps: Steps) -> Callable[[int], bool]:
    listed = chosen_steps("steps", steps)
    if every == "doubling":
        return lambda step: not step & (step - 1) or step in listed
    if every is None and listed:
        return listed.__contains__
    period = whole_number("every, unless it is 'doubling',", 1 if every is None else every)
    return lambda step: not step % period or step in listed


def _check_hosts_agree(about: format.About) -> None:
    """`jit` assumes that a NumPy batch is the same on all hosts, and would mix different ones."""
    if jax.process_count() > 1:
        own = np.frombuffer(fingerprint(dict(about)).encode(), np.uint8)
        if len(np.unique(multihost_utils.process_allgather(own), axis=0)) > 1:
            raise DataError(
                "The hosts give their Recorders different batches, layers or first steps. Give "
                "the same ones on every host. The batch may also be one global array."
            )


def _report(failures: list[BaseException]) -> None:
    """Warns if the last write failed in a program that never waited for it."""
    for error in failures:
        warn(f"The last recording was lost: {error}")
