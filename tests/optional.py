"""torch is the tests' oracle. Without it, a test is skipped when it first reaches for it."""

import importlib.util

import pytest


class Missing:
    def __getattr__(self, name):
        if name.startswith("_"):  # pytest looks over a module's names for fixtures and marks.
            raise AttributeError(name)
        pytest.skip("torch is not installed", allow_module_level=True)


torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else Missing()
