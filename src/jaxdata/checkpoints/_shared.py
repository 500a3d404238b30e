"""The private parts of `checkpoints` that other packages of jaxdata may import."""

from jaxdata.checkpoints._exporting.tensors import torch_match
from jaxdata.checkpoints._matching.match import Match
from jaxdata.checkpoints._matching.models import arrays_of, learned_leaves, target_of
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._published.derived import dequantized
from jaxdata.checkpoints._read import layout_by_names, model_config
from jaxdata.checkpoints._rules import recipes
from jaxdata.checkpoints._tracing.calling import traced_model, without_variables
from jaxdata.checkpoints._tracing.outputs import module_outputs
from jaxdata.checkpoints._tracing.program import Operation, Program
from jaxdata.checkpoints._weights import weights_of

__all__ = [
    "Match",
    "Operation",
    "Program",
    "Target",
    "arrays_of",
    "dequantized",
    "layout_by_names",
    "learned_leaves",
    "model_config",
    "module_outputs",
    "recipes",
    "target_of",
    "torch_match",
    "traced_model",
    "weights_of",
    "without_variables",
]
