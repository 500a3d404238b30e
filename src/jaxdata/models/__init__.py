"""One small Flax NNX decoder: for the demo, and to prove conversions."""

from jaxdata.models._config import DecoderConfig
from jaxdata.models._decoder import Decoder
from jaxdata.models._pretrained import abstract, from_pretrained

__all__ = ["Decoder", "DecoderConfig", "abstract", "from_pretrained"]
