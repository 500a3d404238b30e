"""Tells DeepSpeed's files that hold whole weights from those that hold only parts of them."""

import re
from collections.abc import Mapping
from typing import Any

from jaxdata._files.file import File
from jaxdata._tensors.lazy import Lazy
from jaxdata._util.parsing import Unsupported

ZERO_FILE = re.compile(r"(bf16_)?zero_pp_rank_\d+_?mp_rank_.*_states\.pt")
ZERO_SHARDS = "DeepSpeed ZeRO shards"
ZERO_FIX = (
    "Merge them with the script that DeepSpeed saved beside the `latest` file, "
    "`python zero_to_fp32.py . merged`, and read its result."
)


def weights_key(file: File, saved: object) -> str | None:
    """Where DeepSpeed keeps the weights, if it saved this file. For use inside `parsing`."""
    top = saved if isinstance(saved, dict) else {}
    if ZERO_FILE.fullmatch(file.name) or _is_zero_optimizer(top.get("optimizer_state_dict")):
        raise Unsupported(ZERO_SHARDS, ZERO_FIX)
    if not {"module", "dp_world_size", "mp_world_size"} <= top.keys():
        if _all_matrices_are_empty(top):
            fix = "Set stage3_gather_16bit_weights_on_model_save, or run zero_to_fp32.py."
            raise Unsupported("empty weights, the placeholders of DeepSpeed ZeRO stage 3", fix)
        return None
    if top["module"] is None or top["mp_world_size"] != 1:
        fix = "Merge the parts with the converter of the program that trained it."
        raise Unsupported("one part of a model that DeepSpeed split by tensor or by layer", fix)
    if isinstance(top["module"], dict) and _has_placeholders(
        top["module"], top.get("param_shapes")
    ):
        raise Unsupported(ZERO_SHARDS, ZERO_FIX)
    return "module"


def _is_zero_optimizer(state: object) -> bool:
    return isinstance(state, dict) and "zero_stage" in state


def _has_placeholders(module: Mapping[Any, Any], groups: object) -> bool:
    """Stage 3 lists the true shapes, in a dict for each of the optimizer's groups."""
    return any(
        isinstance(tensor := module.get(name), Lazy) and tensor.shape != shape
        for group in (groups if isinstance(groups, list) else [groups])
        if isinstance(group, dict)
        for name, shape in group.items()
    )


def _all_matrices_are_empty(state: Mapping[Any, Any]) -> bool:
    """What `state_dict()` gives under stage 3, where only small parameters may stay whole."""
    shapes = [
        tensor.shape
        for name, tensor in state.items()
        if isinstance(tensor, Lazy) and isinstance(name, str) and name.endswith(".weight")
    ]
    return shapes.count((0,)) > 1 and all(len(shape) == 1 for shape in shapes)
