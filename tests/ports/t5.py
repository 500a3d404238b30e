"""T5 1.0 in Linen, with scanned blocks. Each stack computes its position bias outside the scan."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from flax import linen as nn

Dense = functools.partial(nn.DenseGeneral, use_bias=False)


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    emb_dim: int
    num_heads: int
    head_dim: int
    mlp_dim: int
    num_encoder_layers: int
    num_decoder_layers: int
    num_buckets: int
    max_distance: int


class RelativeBias(nn.Module):
    cfg: Config
    bidirectional: bool

    @nn.compact
    def __call__(self, length):
        count, start = self.cfg.num_buckets, 0
        table = self.param("table", nn.initializers.normal(), (self.cfg.num_heads, count))
        behind = np.arange(length)[:, None] - np.arange(length)
        if self.bidirectional:
            count //= 2
            start, behind = count * (behind < 0), abs(behind)
        exact = count // 2
        far = np.log(np.maximum(behind, exact) / exact) / np.log(self.cfg.max_distance / exact)
        far = np.minimum(exact + (far * (count - exact)).astype(int), count - 1)
        return table[:, start + np.where(behind < exact, behind.clip(0), far)][None]


class Attention(nn.Module):
    cfg: Config

    @nn.compact
    def __call__(self, x, memory, mask, bias=None):
        heads = (self.cfg.num_heads, self.cfg.head_dim)
        q = Dense(heads, name="wq")(x)
        k = Dense(heads, name="wk")(memory)
        v = Dense(heads, name="wv")(memory)
        # T5 does not scale its logits, so undo the scaling that Linen applies.
        y = nn.dot_product_attention(q * self.cfg.head_dim**0.5, k, v, bias=bias, mask=mask)
        return Dense(self.cfg.emb_dim, axis=(-2, -1), name="wo")(y)


class Block(nn.Module):
    cfg: Config

    @nn.compact
    def __call__(self, x, bias, mask, encoded, encoded_mask):
        y = nn.RMSNorm(name="pre_self_norm")(x)
        x = x + Attention(self.cfg, name="self_attn")(y, y, mask, bias)
        if encoded is not None:
            y = nn.RMSNorm(name="pre_cross_norm")(x)
            x = x + Attention(self.cfg, name="cross_attn")(y, encoded, encoded_mask)
        y = nn.RMSNorm(name="pre_mlp_norm")(x)
        y = nn.relu(Dense(self.cfg.mlp_dim, name="mlp_in")(y))
        return x + Dense(self.cfg.emb_dim, name="mlp_out")(y), None


class Stack(nn.Module):
    cfg: Config
    depth: int

    @nn.compact
    def __call__(self, x, mask, encoded=None, encoded_mask=None):
        bias = RelativeBias(self.cfg, bidirectional=encoded is None, name="relpos")(x.shape[1])
        blocks = nn.scan(
            Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.depth,
        )
        x, _ = blocks(self.cfg, name="layers")(x, bias, mask, encoded, encoded_mask)
        return nn.RMSNorm(name="out_norm")(x)


class Seq2Seq(nn.Module):
    cfg: Config

    def setup(self):
        self.token_embedder = nn.Embed(self.cfg.vocab_size, self.cfg.emb_dim)
        self.enc = Stack(self.cfg, self.cfg.num_encoder_layers)
        self.dec = Stack(self.cfg, self.cfg.num_decoder_layers)

    def __call__(self, source, target):
        """Logits. Token 0 in `source` is padding."""
        valid = jnp.not_equal(source, 0)[:, None, None, :]
        encoded = self.enc(self.token_embedder(source), valid)
        y = self.dec(self.token_embedder(target), nn.make_causal_mask(target), encoded, valid)
        return self.token_embedder.attend(y * self.cfg.emb_dim**-0.5)


def from_config(config):
    return Seq2Seq(
        Config(
            vocab_size=config.vocab_size,
            emb_dim=config.d_model,
            num_heads=config.num_heads,
            head_dim=config.d_kv,
            mlp_dim=config.d_ff,
            num_encoder_layers=config.num_layers,
            num_decoder_layers=config.num_decoder_layers,
            num_buckets=config.relative_attention_num_buckets,
            max_distance=config.relative_attention_max_distance,
        )
    )
