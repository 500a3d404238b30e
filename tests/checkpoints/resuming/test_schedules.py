"""The Optax twins of torch's schedulers, as docs/continuing.md lists them."""

import optax
import pytest
from flax import nnx

from jaxdata import DataWarning, checkpoints

torch = pytest.importorskip("torch")

RATE = 0.1
TWINS = {
    "StepLR": ((3, 0.5), optax.exponential_decay(RATE, 3, 0.5, staircase=True)),
    "ExponentialLR": ((0.9,), optax.exponential_decay(RATE, 1, 0.9)),
    "MultiStepLR": (([2, 7], 0.5), optax.piecewise_constant_schedule(RATE, {2: 0.5, 7: 0.5})),
    "LinearLR": ((0.2, 0.8, 9), optax.linear_schedule(RATE * 0.2, RATE * 0.8, 9)),
    "CosineAnnealingLR": ((9, 0.01), optax.cosine_decay_schedule(RATE, 9, 0.01 / RATE)),
    "ConstantLR": ((1.0,), optax.constant_schedule(RATE)),
}


def saved_run(path, name):
    net = torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 2)})
    adam = torch.optim.Adam(net.parameters(), RATE)
    scheduler, rates = getattr(torch.optim.lr_scheduler, name)(adam, *TWINS[name][0]), []
    for _ in range(7):
        rates += scheduler.get_last_lr()
        net.fc(torch.ones(2)).sum().backward()
        adam.step(), scheduler.step()
    parts = {"model": net, "optimizer": adam, "scheduler": scheduler}
    torch.save({key: each.state_dict() for key, each in parts.items()}, path)
    return rates


def restored(path, rate):
    model = nnx.Dict(fc=nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)
    return checkpoints.restore_optimizer(path, optimizer, model)


@pytest.mark.parametrize("name", TWINS)
def test_each_twin_has_torchs_rates_and_is_continued(tmp_path, name):
    rates, schedule = saved_run(tmp_path / "a.pt", name), TWINS[name][1]
    assert [float(schedule(step)) for step in range(7)] == pytest.approx(rates, rel=1e-5)
    assert restored(tmp_path / "a.pt", schedule).step[...] == 7


@pytest.mark.parametrize("rate", [0.001, optax.warmup_exponential_decay_schedule(0, 1, 2, 3, 0.5)])
def test_another_rate_is_warned_of(tmp_path, rate):
    saved_run(tmp_path / "a.pt", "ConstantLR")
    restored(tmp_path / "a.pt", RATE)
    with pytest.warns(DataWarning, match="learning rate of 0.1 at step 7"):
        restored(tmp_path / "a.pt", rate)
