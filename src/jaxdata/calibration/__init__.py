"""Builds rows of tokens for calibrating a quantizer, with a recipe to reproduce them."""

from jaxdata.calibration._build import build, rebuild
from jaxdata.calibration._data import Data
from jaxdata.calibration._registry import Entry, register, registered
from jaxdata.calibration._set import CalibrationSet, is_saved_set, load, read_recipe

__all__ = [
    "CalibrationSet",
    "Data",
    "Entry",
    "build",
    "is_saved_set",
    "load",
    "read_recipe",
    "rebuild",
    "register",
    "registered",
]
