"""Records and measures how weights, activations and gradients change during training."""

from jaxdata.pythia._analyze import analyze
from jaxdata.pythia._evals import Evals, evals
from jaxdata.pythia._measures.attention import ov_circuit, ov_gradient, value_weights
from jaxdata.pythia._measures.magnitudes import distance, gini, hoyer
from jaxdata.pythia._measures.similarity import cka, gradient_similarity, pwcca
from jaxdata.pythia._measures.spectra import (
    condition_number,
    effective_rank,
    nuclear_norm,
    spectral_norm,
    stable_rank,
)
from jaxdata.pythia._metrics import Metrics
from jaxdata.pythia._opening import metrics, run
from jaxdata.pythia._recording.recorder import Recorder
from jaxdata.pythia._tables.table import SideBySide, Table, side_by_side

__all__ = [
    "Evals",
    "Metrics",
    "Recorder",
    "SideBySide",
    "Table",
    "analyze",
    "cka",
    "condition_number",
    "distance",
    "effective_rank",
    "evals",
    "gini",
    "gradient_similarity",
    "hoyer",
    "metrics",
    "nuclear_norm",
    "ov_circuit",
    "ov_gradient",
    "pwcca",
    "run",
    "side_by_side",
    "spectral_norm",
    "stable_rank",
    "value_weights",
]
