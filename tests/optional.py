"""torch is the tests' oracle. Without it, a test is skipped when it first reaches for it."""

import importlib.util

import pytest


class Missing:
    def __getattr__(self, name):
        if name.startswith("_"):  # pytest looks over a module's names for fixtures and marks.
            raise AttributeError(name)
        pytest.skip("torch is not installed", allow_module_level=True)


if importlib.util.find_spec("torch"):
    import safetensors.torch
    import torch
    from torch import nn
else:
    safetensors = torch = nn = Missing()

__all__ = ["nn", "safetensors", "torch"]
