"""One small Flax NNX language model, which loads the weights of common transformers models."""

from jaxdata.models._config import DecoderConfig
from jaxdata.models._decoder import Decoder
from jaxdata.models._pretrained import abstract, from_pretrained

__all__ = ["Decoder", "DecoderConfig", "abstract", "from_pretrained"]
