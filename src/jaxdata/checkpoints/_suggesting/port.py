"""The public `port` function, which is what `jaxdata port` runs."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxdata._files.paths import PathLike
from jaxdata._util.progress import Progress
from jaxdata.checkpoints._convert import convert
from jaxdata.checkpoints._rules.table import Rules, load_rules
from jaxdata.checkpoints._tracing.trace import load_trace
from jaxdata.checkpoints._weights import weights_of
from jaxdata.errors import DataError, checked_globs


def port(
    trace: PathLike,
    like: Any,
    destination: PathLike,
    *,
    rules: PathLike | None = None,
    keep: Sequence[str] = (),
    overwrite: bool = False,
    log: Callable[[str], object] | None = None,
    progress: Progress | None = None,
) -> Rules:
    """Finds a model's rules, checks them against a trace, and converts the weights to Orbax.

    This is what `jaxdata port` runs.

    Args:
        trace: The file that a trace was saved to.
        like: The model, as for `restore`.
        destination: A local folder, which gets `rules.json` and the Orbax folder `checkpoint`.
        rules: A rules file to check, instead of searching for rules.
        keep: Glob patterns of parameters that torch does not have, such as a new head.
        overwrite: Whether to replace earlier results in `destination`.
        log: A function, such as `print`, that is given the rules and the comparison as text.
        progress: A function that is called with the bytes done so far and the total.

    Returns:
        The rules.

    Raises:
        DataError: If the model differs from torch's. No checkpoint is written then, and any rules
            that were found go to `rules.draft.json`.
    """
    from jaxdata.checkpoints._suggesting.deciding import porter_for

    rules_file, draft, checkpoint = (
        Path(destination, name) for name in ("rules.json", "rules.draft.json", "checkpoint")
    )
    is_given = rules is not None and os.path.abspath(rules) == os.path.abspath(rules_file)
    for path in [checkpoint] if is_given else [rules_file, checkpoint]:
        if path.exists() and not overwrite:
            raise DataError(
                f"{path} exists. Choose another folder, or give overwrite (--overwrite)."
            )
    recorded, given = load_trace(trace), None if rules is None else load_rules(rules)
    kept = [*checked_globs("keep", keep), *(given.keep if given else ())]
    porter = porter_for(weights_of(recorded), like, (), kept)
    outcome = porter.by_trace(recorded) if given is None else porter.prove(recorded, given)
    if log:
        log("\n\n".join(repr(x) for x in (outcome.rules, outcome.comparison) if x is not None))
    Path(destination).mkdir(parents=True, exist_ok=True)
    if not outcome.comparison:
        problem = "The models differ."
        if outcome.open:
            problem = f"{trace} leaves these choices open:{outcome.open_lines}"
        if given is None:
            outcome.rules.save(draft)
            problem += f"\nFix the model, or edit {draft} and give it as rules (--rules)."
        raise DataError(f"{problem} No checkpoint was written.")
    outcome.warn_of_doubts()
    found = outcome.rules
    convert(recorded, checkpoint, like=like, rules=found, overwrite=overwrite, progress=progress)
    found.save(rules_file)
    if rules is None:  # Otherwise the user may have edited the draft, so it stays.
        draft.unlink(missing_ok=True)
    return found
