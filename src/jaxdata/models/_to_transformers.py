"""Writes the `config.json` from which transformers builds the same model as a decoder."""

import dataclasses
import json
from typing import Any

from jaxdata.errors import DataError
from jaxdata.models._config import DecoderConfig
from jaxdata.models._families import FAMILIES, LLAMA3_KEYS, read_keys


def transformers_config(config: DecoderConfig) -> dict[str, Any]:
    """The content of a `config.json`. It is read back, so that no field is lost silently."""
    if config.family not in FAMILIES:
        raise DataError(
            f"The DecoderConfig has family={config.family!r}, so transformers has no model for it. "
            f"Give it one of {', '.join(FAMILIES)}."
        )
    family, fields = FAMILIES[config.family], _spelled_out(config)
    named = fields | {"activation": config.activation.replace("gelu_tanh", "gelu_new")}
    stored = {
        "model_type": config.family,
        "architectures": [family.architecture],
        "dtype": config.dtype,
        # Otherwise transformers would use its default ids, which belong to another vocabulary.
        "bos_token_id": None,
        "eos_token_id": None,
        **{key: named[field] for field, (key, _) in family.keys.items()},
        **_rotary(config),
        **_windows(config),
    }
    content: dict[str, Any] = json.loads(json.dumps(stored, default=lambda number: number.item()))
    if config.width % config.num_heads and config.family in ("gpt2", "gpt_neox", "llama"):
        raise DataError(f"In the family {config.family!r}, num_heads must divide width.")
    back = _spelled_out(dataclasses.replace(read_keys(content, config.family), dtype=config.dtype))
    if lost := [name for name in fields if back[name] != fields[name]]:
        ours, theirs = (", ".join(f"{n}={each[n]!r}" for n in lost) for each in (fields, back))
        raise DataError(
            f"The family {config.family!r} cannot express {ours}: transformers would build "
            f"{theirs}. Change those fields of the DecoderConfig, or its family."
        )
    return content


def _spelled_out(config: DecoderConfig) -> dict[str, Any]:
    """The fields with all defaults filled in, so that equivalent configs compare equal."""
    sliding = tuple(i for i, window in enumerate(config.windows) if window)
    return dataclasses.asdict(config) | {
        "num_kv_heads": config.num_kv_heads or config.num_heads,
        "head_size": config.size_of_head,
        "mlp_width": config.mlp_width or 4 * config.width,
        "out_bias": config.has_out_bias,
        "rotary_scaling": tuple(config.rotary_scaling) if config.rotary_scaling else None,
        "sliding_window": config.sliding_window if sliding else None,
        "sliding_layers": sliding,
    }


def _rotary(config: DecoderConfig) -> dict[str, Any]:
    """Uses the older keys, since an older transformers silently ignores `rope_parameters`."""
    if config.family == "gpt2":
        return {}
    keys: dict[str, Any] = {"rope_theta": config.rotary_base}
    if config.family == "gpt_neox":
        keys = {"rotary_emb_base": config.rotary_base, "rotary_pct": config.rotary_share}
    if config.rotary_scaling:
        *factors, context = config.rotary_scaling
        values = dict(zip(LLAMA3_KEYS, [*factors, int(context)], strict=True))
        keys["rope_scaling"] = {"rope_type": "llama3", **values}
    return keys


def _windows(config: DecoderConfig) -> dict[str, Any]:
    window = config.sliding_window if any(config.windows) else None
    types = ["sliding_attention" if each else "full_attention" for each in config.windows]
    if config.family == "mistral":
        return {"sliding_window": window}
    if config.family == "ministral":  # It needs a window even if no layer has one.
        return {"sliding_window": window or 4096, "layer_types": types}
    if config.family in ("qwen2", "qwen3"):
        return {"use_sliding_window": bool(window), "sliding_window": window, "layer_types": types}
    return {}
