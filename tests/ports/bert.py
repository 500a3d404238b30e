"""A BERT sentence encoder in NNX, from stock layers. It has no pooler."""

import jax.numpy as jnp
from flax import nnx


class EncoderBlock(nnx.Module):
    def __init__(self, config, rngs):
        dim, eps = config.hidden_size, config.layer_norm_eps
        self.mha = nnx.MultiHeadAttention(config.num_attention_heads, dim, decode=False, rngs=rngs)
        self.norm1 = nnx.LayerNorm(dim, epsilon=eps, rngs=rngs)
        self.linear1 = nnx.Linear(dim, config.intermediate_size, rngs=rngs)
        self.linear2 = nnx.Linear(config.intermediate_size, dim, rngs=rngs)
        self.norm2 = nnx.LayerNorm(dim, epsilon=eps, rngs=rngs)
        self.drop = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)

    def __call__(self, x, mask):
        x = self.norm1(x + self.drop(self.mha(x, mask=mask)))
        y = self.linear2(nnx.gelu(self.linear1(x), approximate=False))
        return self.norm2(x + self.drop(y))


class TextEncoder(nnx.Module):
    def __init__(self, config, *, rngs):
        dim = config.hidden_size
        self.tok_emb = nnx.Embed(config.vocab_size, dim, rngs=rngs)
        self.seg_emb = nnx.Embed(config.type_vocab_size, dim, rngs=rngs)
        self.pos_emb = nnx.Embed(config.max_position_embeddings, dim, rngs=rngs)
        self.emb_norm = nnx.LayerNorm(dim, epsilon=config.layer_norm_eps, rngs=rngs)
        self.blocks = nnx.List(EncoderBlock(config, rngs) for _ in range(config.num_hidden_layers))

    def __call__(self, tokens, segments, valid):
        positions = jnp.arange(tokens.shape[1])[None]
        x = self.emb_norm(self.tok_emb(tokens) + self.seg_emb(segments) + self.pos_emb(positions))
        mask = nnx.make_attention_mask(jnp.ones_like(valid), valid)
        for block in self.blocks:
            x = block(x, mask)
        return x
