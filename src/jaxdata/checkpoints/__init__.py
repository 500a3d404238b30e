"""Loads PyTorch checkpoints into JAX models, converts them to Orbax, and exports them back."""

from jaxdata._tensors.formats import FILE_SUFFIXES
from jaxdata.checkpoints._comparing.compare import compare
from jaxdata.checkpoints._comparing.report import Comparison
from jaxdata.checkpoints._convert import Step, convert, plan
from jaxdata.checkpoints._exporting.export import export
from jaxdata.checkpoints._layers.layouts import Layout
from jaxdata.checkpoints._layers.registry import register
from jaxdata.checkpoints._read import Checkpoint, is_checkpoint, read
from jaxdata.checkpoints._restore import restore
from jaxdata.checkpoints._resuming.metadata import metadata
from jaxdata.checkpoints._resuming.restore import restore_optimizer
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.expressions import (
    apply,
    concat,
    flattened,
    interleaved,
    part,
    reshaped,
    resized,
    scaled,
    shifted,
    stacked,
    tied,
    transpose,
    zeros,
)
from jaxdata.checkpoints._rules.table import Rules, load_rules
from jaxdata.checkpoints._suggesting.outcome import UndecidedError
from jaxdata.checkpoints._suggesting.port import port
from jaxdata.checkpoints._suggesting.suggest import suggest
from jaxdata.checkpoints._tracing.record import record
from jaxdata.checkpoints._tracing.trace import Trace, load_trace
from jaxdata.checkpoints._write import write

__all__ = [
    "FILE_SUFFIXES",
    "Checkpoint",
    "Comparison",
    "Conventions",
    "Layout",
    "Rules",
    "Step",
    "Trace",
    "UndecidedError",
    "apply",
    "compare",
    "concat",
    "convert",
    "export",
    "flattened",
    "interleaved",
    "is_checkpoint",
    "load_rules",
    "load_trace",
    "metadata",
    "part",
    "plan",
    "port",
    "read",
    "record",
    "register",
    "reshaped",
    "resized",
    "restore",
    "restore_optimizer",
    "scaled",
    "shifted",
    "stacked",
    "suggest",
    "tied",
    "transpose",
    "write",
    "zeros",
]
