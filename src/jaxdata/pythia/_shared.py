"""What the command uses of this package's insides. None of it is public."""

from jaxdata.pythia._opening import open_metrics

__all__ = ["open_metrics"]
