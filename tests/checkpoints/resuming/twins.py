"""One small network in torch and in Flax, and training loops for both."""

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

from tests.optional import nn, torch

RATE, BEFORE, AFTER = 0.03, 5, 10
DATA = np.random.default_rng(0).normal(size=(BEFORE + AFTER, 2, 16, 4)).astype("f4")
CONSTANT_RATE_IS_MEANT = pytest.mark.filterwarnings(f"ignore:.*the optimizer's is {RATE}\\. ")
"""For tests that take no further step, and so leave out the schedule."""


def factor(step):
    return 0.9**step


def schedule(step):
    return RATE * factor(step)


def torch_net():
    """Its layers have one shape, and their names are not in alphabetical order."""

    class TorchNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.down(self.up(x).tanh())

    torch.manual_seed(0)
    return TorchNet()


class Net(nnx.Module):
    def __init__(self):
        self.up, self.down = (nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, x):
        return self.down(jax.numpy.tanh(self.up(x)))


class LinenNet(linen.Module):
    kernel_init: linen.initializers.Initializer = linen.initializers.zeros

    @linen.compact
    def __call__(self, x):
        up, down = (linen.Dense(4, kernel_init=self.kernel_init, name=n) for n in ("up", "down"))
        return down(jax.numpy.tanh(up(x)))


def decay_groups(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


def matrices(parameters):
    return jax.tree.map(lambda each: each.ndim > 1, parameters)


class TorchRun:
    """It has taken `BEFORE` steps."""

    def __init__(self, make=lambda m: torch.optim.Adam(m.parameters(), RATE), model=None):
        self.model = torch_net() if model is None else model
        self.optimizer = make(self.model)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)
        self.train(DATA[:BEFORE])

    def train(self, data=DATA[BEFORE:]):
        losses = []
        for x, y in torch.tensor(data):
            self.optimizer.zero_grad()
            (loss := ((self.model(x) - y) ** 2).mean()).backward()
            self.optimizer.step()
            self.scheduler.step()
            losses.append(loss.item())
        return losses

    def save(self, folder, **changes):
        parts = {
            key: getattr(self, key).state_dict() for key in ("model", "optimizer", "scheduler")
        }
        torch.save({k: v for k, v in (parts | changes).items() if v is not None}, folder / "run.pt")
        return folder / "run.pt"

    def moment(self, name, key="exp_avg"):
        return self.optimizer.state[self.model.get_parameter(name)][key].numpy()


@nnx.jit
def _step(model, optimizer, x, y):
    loss, gradients = nnx.value_and_grad(lambda m: ((m(x) - y) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def train(model, optimizer, data=DATA[BEFORE:]):
    return [float(_step(model, optimizer, x, y)) for x, y in data]


def train_tree(apply, parameters, transformation, state):
    @jax.jit
    def step(parameters, state, x, y):
        loss, gradients = jax.value_and_grad(lambda p: ((apply(p, x) - y) ** 2).mean())(parameters)
        updates, state = transformation.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, loss

    losses = []
    for x, y in DATA[BEFORE:]:
        parameters, state, loss = step(parameters, state, x, y)
        losses.append(float(loss))
    return losses


def assert_same(losses, expected):
    assert len(losses) == AFTER
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
