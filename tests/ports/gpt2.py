"""GPT-2 in NNX, with separate q, k and v, and the embedding reused for the logits."""

import jax
from flax import nnx


class CausalAttention(nnx.Module):
    def __init__(self, d_model, n_heads, rngs):
        self.n_heads = n_heads
        self.to_q = nnx.Linear(d_model, d_model, rngs=rngs)
        self.to_k = nnx.Linear(d_model, d_model, rngs=rngs)
        self.to_v = nnx.Linear(d_model, d_model, rngs=rngs)
        self.to_out = nnx.Linear(d_model, d_model, rngs=rngs)

    def __call__(self, x):
        heads = (*x.shape[:2], self.n_heads, -1)
        q, k, v = (project(x).reshape(heads) for project in (self.to_q, self.to_k, self.to_v))
        return self.to_out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class FeedForward(nnx.Module):
    def __init__(self, d_model, d_ff, rngs):
        self.expand = nnx.Linear(d_model, d_ff, rngs=rngs)
        self.contract = nnx.Linear(d_ff, d_model, rngs=rngs)

    def __call__(self, x):
        return self.contract(nnx.gelu(self.expand(x)))


class Layer(nnx.Module):
    def __init__(self, config, rngs):
        d_model, eps = config.n_embd, config.layer_norm_epsilon
        self.attention_norm = nnx.LayerNorm(d_model, epsilon=eps, rngs=rngs)
        self.attention = CausalAttention(d_model, config.n_head, rngs)
        self.ff_norm = nnx.LayerNorm(d_model, epsilon=eps, rngs=rngs)
        self.ff = FeedForward(d_model, config.n_inner or 4 * d_model, rngs)

    def __call__(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.ff(self.ff_norm(x))


class GPT(nnx.Module):
    def __init__(self, config, *, rngs):
        d_model = config.n_embd
        self.embed = nnx.Embed(config.vocab_size, d_model, rngs=rngs)
        self.positions = nnx.Param(0.01 * rngs.params.normal((config.n_positions, d_model)))
        self.layers = nnx.List(Layer(config, rngs) for _ in range(config.n_layer))
        self.final_norm = nnx.LayerNorm(d_model, epsilon=config.layer_norm_epsilon, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions[None, : tokens.shape[1]]
        for layer in self.layers:
            x = layer(x)
        return self.embed.attend(self.final_norm(x))
