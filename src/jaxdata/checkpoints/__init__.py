"""Torch checkpoints to Orbax and into Flax models, and back."""

from jaxdata._tensors.formats import FILE_SUFFIXES
from jaxdata.checkpoints._convert import Step, convert, plan
from jaxdata.checkpoints._export import export
from jaxdata.checkpoints._layouts import Layout
from jaxdata.checkpoints._match import Conventions
from jaxdata.checkpoints._read import Checkpoint, is_checkpoint, read
from jaxdata.checkpoints._registry import register
from jaxdata.checkpoints._restore import restore
from jaxdata.checkpoints._write import write

__all__ = [
    "FILE_SUFFIXES",
    "Checkpoint",
    "Conventions",
    "Layout",
    "Step",
    "convert",
    "export",
    "is_checkpoint",
    "plan",
    "read",
    "register",
    "restore",
    "write",
]
