"""Tunix's own Llama 3 and Qwen 3. Each takes `(tokens, positions, cache, mask)` and returns
`(logits, cache)`.

Neither passes `rope_theta` to `apply_rope`, whose default is Qwen 3's value and not Llama 3's.
"""

import contextlib
import functools
import importlib.util
import sys
import warnings
from pathlib import Path

import flax
import jax
import pytest
from flax import nnx


@contextlib.contextmanager
def tunix_settings():
    """Tunix turns eager sharding off for the whole process, uses deprecated names, and broadcasts
    across ranks. This allows all that, and keeps it from other tests."""
    with (
        flax.config.temp_flip_flag("always_shard_variable", False),
        jax.numpy_rank_promotion("allow"),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        yield


@functools.cache
def load(family, rope_theta=None):
    """A private copy of a model's module, with `rope_theta` forced on it if given."""
    package = importlib.util.find_spec("tunix")
    if package is None:
        pytest.skip("google-tunix is not installed")
    # The package's __init__ files are not run, since they import all of Tunix's dependencies.
    sys.modules.setdefault("tunix", importlib.util.module_from_spec(package))
    path = Path(package.origin).parent / "models" / family / "model.py"
    name = f"tunix_{family}_{int(rope_theta or 0)}"
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with tunix_settings():
        spec.loader.exec_module(module)
    model = getattr(module, family.capitalize())
    model.__call__ = tunix_settings()(model.__call__)
    if rope_theta:
        module.apply_rope = functools.partial(module.apply_rope, rope_theta=rope_theta)
    return module


def sizes(config):
    return {
        "num_layers": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "embed_dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "num_heads": config.num_attention_heads,
        "head_dim": config.head_dim,
        "num_kv_heads": config.num_key_value_heads,
        "rope_theta": config.rope_parameters["rope_theta"],
        "norm_eps": config.rms_norm_eps,
    }


def llama3(config, *, fixed):
    """Returns a function that builds the model."""
    module = load("llama3", config.rope_parameters["rope_theta"] if fixed else None)
    own = module.ModelConfig(**sizes(config), weight_tying=config.tie_word_embeddings)
    return tunix_settings()(lambda: module.Llama3(own, rngs=nnx.Rngs(0)))


def qwen3(config):
    """Returns a function that builds the model."""
    module = load("qwen3")
    own = module.ModelConfig(**sizes(config), use_tied_embedding=config.tie_word_embeddings)
    return tunix_settings()(lambda: module.Qwen3(own, rngs=nnx.Rngs(0)))
