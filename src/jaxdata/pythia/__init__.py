"""Weights, gradients, activations and evals from across Pythia's training, and their analyses."""

from jaxdata.pythia._analyses import (
    cka,
    effective_rank,
    gradient_similarity,
    ov_circuit,
    ov_gradient,
    value_weights,
)
from jaxdata.pythia._analyze import analyze
from jaxdata.pythia._evals import Evals, evals
from jaxdata.pythia._metrics import Metrics, metrics
from jaxdata.pythia._table import Table

__all__ = [
    "Evals",
    "Metrics",
    "Table",
    "analyze",
    "cka",
    "effective_rank",
    "evals",
    "gradient_similarity",
    "metrics",
    "ov_circuit",
    "ov_gradient",
    "value_weights",
]
