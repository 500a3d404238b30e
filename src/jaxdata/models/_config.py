"""`DecoderConfig`, which holds the sizes and design choices of a decoder."""

import dataclasses
import numbers

from numpy.typing import DTypeLike

from jaxdata._tensors.dtypes import float_dtype
from jaxdata._util import limits
from jaxdata.errors import DataError, check_choice, whole_number

_SIZES = ("vocab_size", "width", "num_heads")
_OPTIONAL_SIZES = ("num_layers", "num_kv_heads", "head_size", "mlp_width", "learned_positions")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The sizes and the design of a `Decoder`.

    Args:
        vocab_size: The number of token ids.
        width: The size of the hidden state.
        num_layers: The number of transformer layers.
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads. The default is `num_heads`, and fewer need
            `qkv="apart"`.
        head_size: The size of each head. The default is `width / num_heads`.
        mlp_width: The MLP's hidden size. The default is four times `width`.
        qkv: How queries, keys and values are projected. `"joined"` is one projection in the order
            q, k, v, `"by_head"` is one that is ordered head by head, and `"apart"` is three.
        activation: One of `"gelu"`, `"gelu_tanh"`, `"relu"` and `"silu"`.
        gated_mlp: Whether the MLP has a gate, as in Llama.
        norm: `"rms"` for RMSNorm, or `"layer"` for LayerNorm.
        norm_epsilon: The epsilon of every norm.
        attention_bias: Whether attention's projections have biases.
        out_bias: Whether attention's output projection has a bias. The default is `attention_bias`.
        mlp_bias: Whether the MLP's layers have biases.
        qk_norm: Whether to normalize each head's query and key before the rotary embedding.
        sliding_window: How many tokens each token attends to, including itself. By default it
            attends to all earlier tokens.
        sliding_layers: The numbers of the layers that use the window. The default is all layers.
        parallel_residual: Whether attention and the MLP run in parallel, as in GPT-NeoX.
        tied_embeddings: Whether the output head shares the embedding's weights.
        learned_positions: The number of learned position embeddings, or 0 for none.
        rotary_share: The fraction of each head that gets rotary embeddings, or 0 for none.
        rotary_base: The base of the rotary frequencies, which transformers calls `rope_theta`.
        rotary_scaling: Llama 3's rotary scaling: its factor, its low and high frequency factors,
            and the original context length.
        family: The `model_type` in transformers whose checkpoints fit this design, if any.
        dtype: The dtype of parameters and activations. Norms, rotary angles and the softmax are
            always computed in float32.
    """

    vocab_size: int
    width: int = 64
    num_layers: int = 2
    num_heads: int = 4
    num_kv_heads: int | None = None
    head_size: int | None = None
    mlp_width: int | None = None
    qkv: str = "joined"
    activation: str = "gelu_tanh"
    gated_mlp: bool = False
    norm: str = "rms"
    norm_epsilon: float = 1e-5
    attention_bias: bool = False
    out_bias: bool | None = None
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_window: int | None = None
    sliding_layers: tuple[int, ...] | None = None
    parallel_residual: bool = False
    tied_embeddings: bool = True
    learned_positions: int = 0
    rotary_share: float = 1.0
    rotary_base: float = 10_000.0
    rotary_scaling: tuple[float, float, float, float] | None = None
    family: str | None = None
    dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        check_choice("qkv", self.qkv, ("joined", "by_head", "apart"))
        check_choice("activation", self.activation, ("gelu", "gelu_tanh", "relu", "silu"))
        check_choice("norm", self.norm, ("layer", "rms"))
        object.__setattr__(self, "dtype", float_dtype(self.dtype).name)
        check_choice("dtype", self.dtype, ("float32", "bfloat16", "float16"))
        self._check_numbers()
        self._check_window()
        if (self.head_size is None and self.width % self.num_heads) or self.rotary_size % 2:
            raise DataError(
                f"width={self.width} does not give {self.num_heads} heads of an even size. "
                f"Use a multiple of {2 * self.num_heads}."
            )
        if self.num_kv_heads not in (None, self.num_heads) and self.qkv != "apart":
            raise DataError("Fewer key and value heads need qkv='apart'.")
        if self.num_kv_heads and self.num_heads % self.num_kv_heads:
            raise DataError(
                f"{self.num_heads} heads cannot share {self.num_kv_heads} key and value heads. "
                "Use a number that divides the heads."
            )

    def _check_numbers(self) -> None:
        for name in (*_SIZES, *_OPTIONAL_SIZES):
            most = limits.MOST_LAYERS if name == "num_layers" else limits.LARGEST_MODEL_SIZE
            if (size := getattr(self, name)) is None and name not in (*_SIZES, "num_layers"):
                continue
            if whole_number(name, size, int(name in _SIZES)) > most:
                raise DataError(f"{name} must be at most {most:,}, not {size:,}.")
        if self.num_heads * self.size_of_head > limits.LARGEST_MODEL_SIZE:
            raise DataError(f"All heads together may be {limits.LARGEST_MODEL_SIZE:,} wide.")
        reals = self.norm_epsilon, self.rotary_share, self.rotary_base, *(self.rotary_scaling or ())
        if not all(isinstance(each, numbers.Real) and 0 <= float(each) < 1e308 for each in reals):
            raise DataError("norm_epsilon and the rotary options must be finite and at least 0.")
        if self.rotary_share > 1:
            raise DataError(f"rotary_share must be at most 1, not {self.rotary_share}.")

    def _check_window(self) -> None:
        if self.sliding_window is not None:
            whole_number("sliding_window", self.sliding_window)
        elif self.sliding_layers:
            raise DataError("sliding_layers needs a sliding_window.")
        if not set(self.sliding_layers or ()) <= set(range(self.num_layers)):
            raise DataError(
                f"sliding_layers must be numbers below num_layers={self.num_layers}, not "
                f"{self.sliding_layers}."
            )

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's window, or None where it sees the whole past."""
        layers = range(self.num_layers)
        sliding = layers if self.sliding_layers is None else self.sliding_layers
        return tuple(self.sliding_window if i in sliding else None for i in layers)

    @property
    def has_out_bias(self) -> bool:
        return self.attention_bias if self.out_bias is None else self.out_bias

    @property
    def size_of_head(self) -> int:
        return self.head_size or self.width // self.num_heads

    @property
    def rotary_size(self) -> int:
        return int(self.size_of_head * self.rotary_share)
