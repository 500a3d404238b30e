"""A ViT classifier in NNX, for NHWC images. `nnx.vmap` stacks its layers; `nnx.scan` runs them."""

import jax.numpy as jnp
from flax import nnx


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width, eps = config.hidden_size, config.layer_norm_eps
        self.pre_attn = nnx.LayerNorm(width, epsilon=eps, rngs=rngs)
        self.sa = nnx.MultiHeadAttention(config.num_attention_heads, width, decode=False, rngs=rngs)
        self.pre_ffn = nnx.LayerNorm(width, epsilon=eps, rngs=rngs)
        self.ffn = nnx.Sequential(
            nnx.Linear(width, config.intermediate_size, rngs=rngs),
            gelu,
            nnx.Linear(config.intermediate_size, width, rngs=rngs),
        )

    def __call__(self, x):
        x = x + self.sa(self.pre_attn(x))
        return x + self.ffn(self.pre_ffn(x))


def gelu(x):
    return nnx.gelu(x, approximate=False)


class VisionTransformer(nnx.Module):
    def __init__(self, config, *, rngs):
        width, patch = config.hidden_size, (config.patch_size, config.patch_size)
        length = (config.image_size // config.patch_size) ** 2 + 1
        self.stem = nnx.Conv(config.num_channels, width, patch, patch, padding="VALID", rngs=rngs)
        self.cls = nnx.Param(jnp.zeros(width))
        self.posemb = nnx.Param(nnx.initializers.normal(0.02)(rngs.params(), (length, width)))

        @nnx.split_rngs(splits=config.num_hidden_layers)
        @nnx.vmap
        def create_block(rngs):
            return Block(config, rngs)

        self.trunk = create_block(rngs)
        self.pre_head = nnx.LayerNorm(width, epsilon=config.layer_norm_eps, rngs=rngs)
        self.head = nnx.Linear(width, config.num_labels, rngs=rngs)

    def __call__(self, images):
        x = self.stem(images)
        n, h, w, c = x.shape
        cls = jnp.broadcast_to(self.cls[...], (n, 1, c))
        x = jnp.concatenate([cls, x.reshape(n, h * w, c)], axis=1) + self.posemb[None]

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def forward(x, block):
            return block(x)

        return self.head(self.pre_head(forward(x, self.trunk)[:, 0]))
