"""Tells which checkpoints of a zoo come from one training run."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxdata._util.path_numbers import STEP_FIELDS

_FOLDERS = ("checkpoints", "ckpts", "ckpt")
_COLUMNS = ("run", "run_id", "run_name")
_PROGRESS = re.compile(
    rf"(?<![a-z])((global_?)?({'|'.join(STEP_FIELDS)})[-=_]?\d+|(best|last|latest|final)(?![a-z]))"
    r"|^\d+$|^e\d+"
)
_OF_A_MOMENT = re.compile(
    rf"{_PROGRESS.pattern}|(\.[a-z]\w*)+$|-v\d+"
    r"|(?<![a-z])(((val|train|test)\w*=|(f1|auc|auroc|map|miou|bleu|ppl|score|top\d)=|(val_|train_|test_)?(loss|acc)[a-z]*[-=_]?)-?\d+(\.\d+)?"
    r"|(model|checkpoint|weights)(?![a-z]))"
)
"""The parts of a name that may differ within a run."""


def runs_among(paths: Sequence[str | None], columns: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """A number for each checkpoint's run, or None if nothing shows runs."""
    by_name = {name.lower(): column for name, column in columns.items() if column.ndim == 1}
    for name in _COLUMNS:
        if name in by_name:
            return np.unique(by_name[name], return_inverse=True)[1]
    numbers: dict[object, int] = {}
    runs = [numbers.setdefault(_run(p) if p else at, len(numbers)) for at, p in enumerate(paths)]
    return np.array(runs) if len(numbers) < len(set(paths)) and None not in paths else None


def _run(path: str) -> tuple[str, ...]:
    """The path without what counts progress.

    >>> _run("a/checkpoints/e1-f1=0.5.pt") == _run("a/best.pt")
    True
    >>> _run("a/epoch=3-val_loss=0.25.ckpt") == _run("a/last.ckpt") != _run("b/last.ckpt")
    True
    """
    parts = [part for part in path.rstrip("/").split("/") if part.lower() not in _FOLDERS]
    # The count is in the checkpoint's own name, or in that of the folder that holds its files.
    for at in range(max(len(parts) - 2, 0), len(parts))[::-1]:
        if _PROGRESS.search(parts[at].lower()):
            own = [part for part in parts[at + 1 :] if re.search(r"\d", part)]
            rest = " ".join(_OF_A_MOMENT.sub("", part.lower()) for part in [parts[at], *own])
            return *parts[:at], *re.findall(r"[^-_= ]+", rest)
    is_final = re.match(r"(adapter_|pytorch_)?model\.[a-z]", parts[-1])  # As Trainer leaves it.
    return tuple(parts[:-1] if is_final else parts)
