"""The internals of this package that the command uses. None of them is public."""

from jaxdata.pythia._opening import open_metrics

__all__ = ["open_metrics"]
