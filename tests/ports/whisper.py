"""Whisper in compact Linen, with most layers left to name themselves.

Linen's attention has a bias on all four projections or on none, so the keys have one that the
original lacks. Softmax cancels it.
"""

import functools

from flax import linen as nn

LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-5)
gelu = functools.partial(nn.gelu, approximate=False)


class MlpBlock(nn.Module):
    mlp_dim: int

    @nn.compact
    def __call__(self, x):
        y = gelu(nn.Dense(self.mlp_dim)(x))
        return nn.Dense(x.shape[-1])(y)


class ResidualBlock(nn.Module):
    num_heads: int
    mlp_dim: int

    @nn.compact
    def __call__(self, x, memory=None, mask=None):
        x = x + nn.MultiHeadDotProductAttention(self.num_heads)(LayerNorm()(x), mask=mask)
        if memory is not None:
            x = x + nn.MultiHeadDotProductAttention(self.num_heads)(LayerNorm()(x), memory)
        return x + MlpBlock(self.mlp_dim)(LayerNorm()(x))


class AudioTower(nn.Module):
    width: int
    depth: int
    num_heads: int
    mlp_dim: int

    @nn.compact
    def __call__(self, mel):
        x = gelu(nn.Conv(self.width, (3,), padding=1)(mel))
        x = gelu(nn.Conv(self.width, (3,), strides=2, padding=1)(x))
        x = x + self.param("pos_embedding", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for _ in range(self.depth):
            x = ResidualBlock(self.num_heads, self.mlp_dim)(x)
        return LayerNorm()(x)


class TextTower(nn.Module):
    width: int
    depth: int
    num_heads: int
    mlp_dim: int
    vocab_size: int
    max_len: int

    @nn.compact
    def __call__(self, tokens, memory):
        embed = nn.Embed(self.vocab_size, self.width)
        shape = (1, self.max_len, self.width)
        positions = self.param("pos_embedding", nn.initializers.normal(0.02), shape)
        x = embed(tokens) + positions[:, : tokens.shape[1]]
        for _ in range(self.depth):
            x = ResidualBlock(self.num_heads, self.mlp_dim)(x, memory, nn.make_causal_mask(tokens))
        return embed.attend(LayerNorm()(x))


class Transcriber(nn.Module):
    audio: nn.Module
    text: nn.Module

    def __call__(self, mel, tokens):
        """Logits, from `mel` of shape (batch, frames, bins)."""
        return self.text(tokens, self.audio(mel))


def from_config(config):
    return Transcriber(
        audio=AudioTower(
            width=config.d_model,
            depth=config.encoder_layers,
            num_heads=config.encoder_attention_heads,
            mlp_dim=config.encoder_ffn_dim,
        ),
        text=TextTower(
            width=config.d_model,
            depth=config.decoder_layers,
            num_heads=config.decoder_attention_heads,
            mlp_dim=config.decoder_ffn_dim,
            vocab_size=config.vocab_size,
            max_len=config.max_target_positions,
        ),
    )
