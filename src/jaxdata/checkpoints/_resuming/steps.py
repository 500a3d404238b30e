"""Finds how many steps a run has taken, and never guesses."""

from collections.abc import Mapping

from jaxdata._files.access import is_url
from jaxdata._util.parsing import expect, parsing
from jaxdata.checkpoints._resuming.saved_run import SavedTraining, as_count
from jaxdata.checkpoints._resuming.torch_optimizer import TorchParameter, steps_of
from jaxdata.errors import DataError, warn


def adam_step(run: SavedTraining, parameters: Mapping[str, TorchParameter]) -> int | None:
    """The step that Adam's bias correction uses. All parameters must agree on it."""
    steps = steps_of(parameters.values(), is_url(run.path))
    with parsing(run.path, "a checkpoint of Adam"):
        expect(None not in steps, "a parameter's step is no whole number")
    first = {step or 0: name for name, step in zip(parameters, steps, strict=True)}
    if len(first) > 1:
        least, most = min(first), max(first)
        raise DataError(
            f"{run.path}: torch has stepped {first[most]} {most:,} times and {first[least]} "
            f"{least:,} times, as happens to a layer that is unfrozen late or seldom used. Optax "
            "has one count for all, so the next steps would differ. To drop the moments of the "
            "parameters that lag behind, name them in restore_optimizer's keep."
        )
    return next(iter(first), None)


def schedule_step(
    run: SavedTraining, counted: int | None, has_schedule: bool, has_step: bool
) -> int:
    """The step from which schedules continue. `counted` is the optimizer's own, if it has one."""
    step, why = recorded_step(run) if counted is None else (counted, "")
    if step is None:
        message = f"{run.path} does not tell how many steps its optimizer has taken: {why}."
        if has_schedule:
            raise DataError(f"{message} Give the number of updates so far as step.")
        if has_step:
            warn(f"{message} The new one counts from 0, unless you give step.")
        return 0
    if has_schedule and (other := _other_count(run, step)):
        warn(
            f"{run.path} has taken {step:,} steps, but {other}. Optax's schedules count steps, and "
            f"continue from {step:,}. If torch stepped its scheduler once an epoch, write yours as "
            "a function of step // steps_per_epoch. Give step to confirm this count, or to choose "
            "another."
        )
    return step


def _other_count(run: SavedTraining, step: int) -> str | None:
    """Says what torch's schedule may have read, if that is not `step`."""
    if counts := run.scheduler_counts:
        said = f"its scheduler has counted {max(counts):,}, perhaps epochs"
        return None if step in counts else said
    # A loop may save the index of its last step, which is one less than their count.
    if (steps := run.steps) and {step, step - 1}.isdisjoint(steps.values()):
        return " and ".join(f"its {key} is {saved:,}" for key, saved in steps.items())
    return None


def recorded_step(run: SavedTraining) -> tuple[int | None, str]:
    """Finds SGD's step elsewhere in the file. Returns it, or None and the reason."""
    steps, counts = run.steps, run.scheduler_counts
    if len(run.optimizers) > 1:
        return None, "the steps of its several optimizers cannot be told apart"
    if "global_step" in steps and (run.is_trainer or "pytorch-lightning_version" in run.tree):
        return steps["global_step"], ""
    if len(found := counts | set(steps.values())) > 1:
        said = [f"its {key} is {step:,}" for key, step in steps.items()]
        return None, " while ".join(said + [f"a scheduler has counted {n:,}" for n in counts])
    if not found:
        return None, "it has neither a step nor a scheduler that counts"
    step = found.pop()
    epochs = {as_count(run.value(key)) for key in ("epoch", "last_epoch", "start_epoch")}
    if not steps and epochs & {step, step - 1}:
        return None, f"its scheduler, at {step:,}, seems to count epochs"
    return step, ""
