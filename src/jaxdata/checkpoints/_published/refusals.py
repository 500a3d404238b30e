"""Errors for tensors that would load as something that they are not."""

import re
from collections.abc import Mapping
from typing import Any

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._published.quantized import is_fp8, scale_names
from jaxdata.checkpoints._published.scales import spread
from jaxdata.checkpoints._published.schemes import Quantization, quantization_in, scheme_by_names
from jaxdata.errors import DataError

_FIX = (
    "jaxdata dequantizes fp8, int8 with scales, and mxfp4. Use the model's unquantized release, or "
    "dequantize it with the library that made it (in transformers, model.dequantize()) and save it "
    "again."
)
_WEIGHT = re.compile(r"(weight|kernel|embedding|codes|qzeros|packed|blocks|_data|W_q|\bw)[^.]*$")
_BUFFER = re.compile(
    r"(?<![a-z])(mask(s|ed)?|causal|tri[lu]|ids|idx|index|indices|counts?|counter|steps?)"
    r"(?![a-z])[^.]*$"
)
_SCALE = re.compile(r"scal(e|ing)|absmax|amax|SCB")
_LORA = re.compile(r"(.*\.|)lora_(?:embedding_)?A(\..+)?")


def refuse_codes(
    name: str, tensors: Mapping[str, Lazy], config: Mapping[str, Any] | None, path: str
) -> None:
    """Raises if a tensor that is about to be cast to floats holds quantized codes."""
    if not _holds_codes(name, tensors, config):
        return
    codes, quantization = tensors[name], quantization_in(config)
    refuse_unread(tensors, quantization, path)
    start = f"{name!r} in {path} holds quantized codes ({codes.dtype}), not weights"
    for each in scale_names(name, tensors, quantization):
        if spread(tensors[each], codes.shape, quantization.blocks) is None:
            raise DataError(
                f"{start}, and it is not clear which of {tensors[each].shape} scales in {each!r} "
                f"goes with which of {codes.shape} codes. If they are for blocks, keep the model's "
                f"own config.json, which has their size, beside the weights. {_FIX}"
            )
    raise DataError(
        f"{start}, and a cast to floats would give wrong values. {_FIX} If it is a buffer of "
        "plain numbers, keep it in its own dtype."
    )


def _holds_codes(name: str, tensors: Mapping[str, Lazy], config: Mapping[str, Any] | None) -> bool:
    dtype, shape = tensors[name].dtype, tensors[name].shape
    if not shape or dtype.kind in "bc":
        return False
    if is_fp8(dtype):
        return quantization_in(config).is_declared or has_scale(name, tensors)
    if is_float(dtype):  # Codes that were cast, or that bitsandbytes packed into floats.
        return f"{name}_scale_inv" in tensors or f"{name}.absmax" in tensors
    is_causal_mask = name.rpartition(".")[2] == "bias" and len(shape) > 1  # As in GPT-2.
    if is_causal_mask or _BUFFER.search(name):
        return f"{name}_scale" in tensors
    if dtype.itemsize == 1 or (dtype.itemsize < 8 and _WEIGHT.search(name)):
        return True
    return has_scale(name, tensors)


def has_scale(name: str, tensors: Mapping[str, Lazy]) -> bool:
    """Whether a tensor beside it is named like a scale, in any quantization scheme."""
    layer, is_weight = name[: name.rfind(".") + 1], _WEIGHT.search(name)
    return any(
        other.startswith((f"{name}_", f"{name}.")) or (is_weight and "." not in other[len(layer) :])
        for other in tensors
        if other.startswith(layer) and other != name and _SCALE.search(other, len(layer))
    )


def refuse_other_schemes(
    tensors: Mapping[str, Lazy], config: Mapping[str, Any] | None, path: str
) -> None:
    """Refuses, by name, quantization that is not read and LoRA layers that are not merged."""
    refuse_unread(tensors, quantization_in(config), path)
    for name in tensors:
        found = _LORA.fullmatch(name) if "lora_" in name else None
        if found and found[2] in (None, ".weight") and f"{found[1]}weight" not in tensors:
            raise DataError(
                f"{path} holds a LoRA adapter ({name!r}), without the model that it adapts. Give "
                "that model, and the adapter's folder: restore(base, like, adapter=folder)."
            )
    for name in tensors:
        is_wrapped = name.startswith("base_model.model.") and ".base_layer." in name
        if is_wrapped or ("lora_" in name and _LORA.fullmatch(name)):
            raise DataError(
                f"{path} holds PEFT layers that are not merged ({name!r}), and lacks the settings "
                "to merge them. In torch, save model.merge_and_unload(). Or save the adapter with "
                "model.save_pretrained(folder), and use restore(base, like, adapter=folder)."
            )


def refuse_unread(tensors: Mapping[str, Lazy], quantization: Quantization, path: str) -> None:
    if scheme := quantization.unread or scheme_by_names(tensors):
        raise DataError(f"{path} is quantized with {scheme}. {_FIX}")
