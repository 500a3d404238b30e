"""What a `config.json` and the names of tensors say about quantization."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

_READ_METHODS = ("", "fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "bitsandbytes", "mxfp4")
_READ_FORMATS = (
    *("", "dense", "mixed-precision"),
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "mxfp8")),
)
_TITLES = {"gptq": "GPTQ", "awq": "AWQ", "hqq": "HQQ", "aqlm": "AQLM", "nvfp4": "NVFP4"}
_TITLES |= {"pack-quantized": "packed int4 or int8", "nvfp4-pack-quantized": "NVFP4"}
_SIGNS = {
    "bitsandbytes 4-bit": r"weight\.(absmax|quant_state\.bitsandbytes__\w+)",
    "NVFP4": r"weight_(global_scale|scale_2)",
    "GPTQ": r"(weight_)?g_idx",
    "GPTQ or AWQ": r"qweight|qzeros",
    "HQQ": r"W_q",
    "packed int4 or another packed format": r"weight_packed",
    "AWQ or SmoothQuant": r"_?pre_quant_scale",
    "quanto": r"weight\._data(\._data)?",
    "torch.ao": r"_packed_params(\..+)?",
}
"""For each unsupported scheme, how its tensors' names end. The first match names it."""
_ANY_SIGN = re.compile(rf"(?:^|\.)(?:{'|'.join(_SIGNS.values())})$")


@dataclasses.dataclass(frozen=True)
class Quantization:
    is_declared: bool
    method: str
    blocks: frozenset[tuple[int, ...]]
    """The shapes of the blocks that share a scale, along a weight's last two axes."""
    unread: str | None
    """The scheme's name if we do not support it, and otherwise None."""


def quantization_in(config: Mapping[str, Any] | None) -> Quantization:
    whole = _mapping(config)
    settings = _mapping(
        whole.get("quantization_config")
        or _mapping(whole.get("text_config")).get("quantization_config")
        or whole.get("compression_config")
    )
    method = str(settings.get("quant_method") or "").lower()
    sizes = [settings.get("weight_block_size")]
    for group in _mapping(settings.get("config_groups")).values():
        weights = _mapping(_mapping(group).get("weights"))
        sizes += [weights.get("block_structure"), [1, weights.get("group_size")]]
    blocks = frozenset(
        tuple(size)
        for size in sizes
        if isinstance(size, list | tuple) and len(size) == 2
        if all(isinstance(each, int) and each > 0 for each in size)
    )
    return Quantization(bool(settings), method, blocks, _unread(method, settings))


def _unread(method: str, settings: Mapping[str, Any]) -> str | None:
    if settings.get("load_in_4bit"):
        return "bitsandbytes 4-bit"
    if method == "modelopt":
        algorithm = settings.get("quant_algo")
        return None if algorithm == "FP8" else f"ModelOpt {algorithm}"
    if method not in _READ_METHODS:
        return _TITLES.get(method, method)
    if method != "compressed-tensors":
        return None
    if (format := str(settings.get("format") or "")) not in _READ_FORMATS:
        return f"{_TITLES.get(format, format)} (compressed-tensors)"
    for group in _mapping(_mapping(settings.get("transform_config")).get("config_groups")).values():
        for each in _mapping(group).get("apply") or ():
            if _mapping(each).get("location") not in ("weight_input", "weight_output"):
                return "rotations of the activations (compressed-tensors)"
    return None


def scheme_by_names(names: Iterable[str]) -> str | None:
    """Describes an unsupported scheme that the names reveal, or returns None."""
    signs = [name for name in names if _ANY_SIGN.search(name)]
    for scheme, sign in _SIGNS.items():
        pattern = re.compile(rf"(?:^|\.)(?:{sign})$")
        if found := next(filter(pattern.search, signs), None):
            return f"{scheme}, as {found!r} shows"
    return None


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
