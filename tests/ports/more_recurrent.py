"""Recurrent twins, on Flax's own cells. Those have one bias where torch adds two."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx


class Tagger(nnx.Module):
    def __init__(self, rngs):
        def lstm(features):
            return nnx.RNN(nnx.OptimizedLSTMCell(features, 12, rngs=rngs), rngs=rngs)

        self.lookup = nnx.Embed(50, 12, rngs=rngs)
        self.lower = nnx.Bidirectional(lstm(12), lstm(12), rngs=rngs)
        self.upper = nnx.Bidirectional(lstm(24), lstm(24), rngs=rngs)
        self.emissions = nnx.Linear(24, 7, rngs=rngs)

    def __call__(self, words):
        return self.emissions(self.upper(self.lower(self.lookup(words))))


class Forecaster(nn.Module):
    hidden: int = 16

    def setup(self):
        self.recurrences = [nn.RNN(nn.GRUCell(self.hidden)) for _ in range(2)]
        self.regressor = nn.Dense(3)

    def __call__(self, series):
        for recurrence in self.recurrences:
            series = recurrence(series)
        return self.regressor(series[:, -1])


class Elman(nnx.Module):
    def __init__(self, rngs):
        self.a = nnx.Linear(16, 50, rngs=rngs)
        self.b = nnx.SimpleCell(16, 16, rngs=rngs)
        self.c = nnx.Embed(50, 16, rngs=rngs)
        self.d = nnx.SimpleCell(16, 16, rngs=rngs)

    def __call__(self, ids):
        def step(carry, x):
            low, x = self.d(carry[0], x)
            high, x = self.b(carry[1], x)
            return (low, high), x

        zeros = jnp.zeros((len(ids), 16))
        _, states = jax.lax.scan(step, (zeros, zeros), self.c(ids.T))
        return self.a(states.swapaxes(0, 1))
