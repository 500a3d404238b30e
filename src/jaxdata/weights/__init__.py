"""Neural network weights as data: parameter tokens, position embeddings and model zoos."""

from jaxdata.weights._embeddings import sincos_1d, sincos_2d
from jaxdata.weights._fit import fit
from jaxdata.weights._load import is_tokenizer, load_tokenizer
from jaxdata.weights._survey import Survey, survey
from jaxdata.weights._symmetry.deriving import symmetry
from jaxdata.weights._symmetry.loading import is_symmetry, load_symmetry
from jaxdata.weights._symmetry.symmetry import Symmetry
from jaxdata.weights._tokenizer import Tokenizer
from jaxdata.weights._zoo import Zoo, from_name, zoo

__all__ = [
    "Survey",
    "Symmetry",
    "Tokenizer",
    "Zoo",
    "fit",
    "from_name",
    "is_symmetry",
    "is_tokenizer",
    "load_symmetry",
    "load_tokenizer",
    "sincos_1d",
    "sincos_2d",
    "survey",
    "symmetry",
    "zoo",
]
