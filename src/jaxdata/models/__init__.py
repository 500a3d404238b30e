"""One small Flax NNX decoder, for the demo and the examples."""

from jaxdata.models._decoder import Decoder, DecoderConfig

__all__ = ["Decoder", "DecoderConfig"]
