"""Each moment reaches its own parameter, or the call is refused."""

import numpy as np
import optax
import pytest
from flax import nnx

from jaxdata import DataError, DataWarning
from jaxdata.checkpoints import convert, restore_optimizer, write
from tests.checkpoints.resuming import twins
from tests.checkpoints.resuming.twins import CONSTANT_RATE_IS_MEANT, RATE, Net, TorchRun
from tests.optional import nn, torch

pytestmark = CONSTANT_RATE_IS_MEANT
ADAM = optax.adam(RATE)


def adam_of(choose):
    return lambda model: torch.optim.Adam(choose(model), RATE)


def assert_paired(run, state, *layers):
    for layer in layers or ("up", "down"):
        moment = state[0].mu[layer]["kernel"][...]
        np.testing.assert_array_equal(moment, run.moment(f"{layer}.weight").T)


def sequential(*sizes):
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(*(nnx.Linear(a, b, rngs=rngs) for a, b in sizes))

    return nn.Sequential(*(nn.Linear(*each) for each in sizes)), make


def test_groups_with_equal_shapes_need_names_and_the_error_says_how_to_make_them(tmp_path):
    run = TorchRun(adam_of(lambda m: [{"params": each.parameters()} for each in (m.down, m.up)]))
    path = run.save(tmp_path)
    with pytest.raises(DataError, match="run.pt does not name.*several groups") as caught:
        restore_optimizer(path, ADAM, Net)
    exec(str(caught.value).splitlines()[-1], made := dict(vars(run)))
    assert_paired(run, restore_optimizer(path, ADAM, Net, names=made["names"]))


def test_groups_with_distinct_shapes_need_none(tmp_path):
    model, make = sequential((4, 3), (3, 4))
    run = TorchRun(adam_of(lambda m: [{"params": m[i].parameters()} for i in (1, 0)]), model)
    mu = restore_optimizer(run.save(tmp_path), ADAM, make)[0].mu
    np.testing.assert_array_equal(mu["layers"][0]["kernel"][...], run.moment("0.weight").T)


def test_one_group_that_is_seen_to_be_in_another_order(tmp_path):
    model, make = sequential((4, 4), (4, 3), (3, 4), (4, 4))
    run = TorchRun(adam_of(lambda m: list(m.parameters())[::-1]), model)
    with pytest.raises(DataError, match="not the model's order"):
        restore_optimizer(run.save(tmp_path), ADAM, make)


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod."])
def test_param_names_go_before_the_order(tmp_path, wrapper):
    run = TorchRun(adam_of(lambda m: [(wrapper + n, p) for n, p in m.named_parameters()][::-1]))
    assert_paired(run, restore_optimizer(run.save(tmp_path), ADAM, Net))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["up.weight"], "groups of \\[4\\] parameters"),
        ("abcd", "groups of"),
        (["up.bias", "up.weight", "down.bias", "down.weight"], "the names are wrong"),
        (["up.weight", "up.bias", "up.weight", "down.bias"], "named twice"),
        (["up.weight", "up.bias", "dawn.weight", "down.bias"], "dawn.weight.*no such tensor"),
    ],
)
def test_wrong_names(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        restore_optimizer(TorchRun().save(tmp_path), ADAM, Net, names=names)


def test_a_norms_statistics_are_passed_over_but_other_buffers_leave_doubt(tmp_path):
    run = TorchRun(model=nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4)))

    def make():
        return nnx.Sequential(
            nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        )

    run.model.register_buffer("mask", torch.ones(7, 7))
    mu = restore_optimizer(run.save(tmp_path), ADAM, make, ignore=["mask"])[0].mu
    np.testing.assert_array_equal(mu["layers"][1]["bias"][...], run.moment("1.bias"))
    run.model.mask = torch.ones(4)
    with pytest.raises(DataError, match="buffers or frozen"):
        restore_optimizer(run.save(tmp_path), ADAM, make, ignore=["mask"])


def test_frozen_parameters(tmp_path):
    (model := twins.torch_net()).up.requires_grad_(False)
    path = (run := TorchRun(model=model)).save(tmp_path)
    with pytest.warns(DataWarning, match="no moments for 2 .* up.bias"):
        state = restore_optimizer(path, ADAM, Net)
    assert_paired(run, state, "down")
    assert not state[0].nu["up"]["kernel"][...].any()
    restore_optimizer(path, ADAM, Net, keep=["up"])
    restore_optimizer(path, nnx.Optimizer(Net(), ADAM, wrt=nnx.PathContains("down")), Net)

    path = TorchRun(adam_of(lambda m: m.down.parameters()), model).save(tmp_path)
    with pytest.raises(DataError, match="buffers or frozen"):
        restore_optimizer(path, ADAM, Net)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_alphabetical_weights_have_no_order(tmp_path, name):
    run = TorchRun()
    write({k: v.numpy() for k, v in sorted(run.model.state_dict().items())}, tmp_path / name)
    with pytest.raises(DataError, match="does not keep the model's order"):
        restore_optimizer(run.save(tmp_path, model=None), ADAM, Net, weights=tmp_path / name)


def test_numbered_layers_have_an_order_in_any_file(tmp_path):
    model, make = sequential(*[(4, 4)] * 11)
    run = TorchRun(model=model)
    write({k: v.numpy() for k, v in model.state_dict().items()}, tmp_path / "model.safetensors")
    torch.save(run.optimizer.state_dict(), tmp_path / "optimizer.bin")
    mu = restore_optimizer(tmp_path, ADAM, make)[0].mu
    for i in range(11):
        np.testing.assert_array_equal(mu["layers"][i]["bias"][...], run.moment(f"{i}.bias"))


def test_an_optimizer_alone(tmp_path):
    run, path = TorchRun(), tmp_path / "optimizer.pt"
    torch.save(run.optimizer.state_dict(), path)
    with pytest.raises(DataError, match="no weights. Give their checkpoint as weights"):
        restore_optimizer(path, ADAM, Net)
    assert_paired(run, restore_optimizer(path, ADAM, Net, weights=run.model.state_dict()))
    names = [name for name, _ in run.model.named_parameters()]
    assert_paired(run, restore_optimizer(path, ADAM, Net, names=names))

    convert(run.model.state_dict(), tmp_path / "orbax", like=Net)
    with pytest.raises(DataError, match="has Flax's layouts"):
        restore_optimizer(path, ADAM, Net, names=names, weights=tmp_path / "orbax")


def test_tied_weights(tmp_path):
    model = twins.torch_net()
    model.down.weight = model.up.weight
    path = (run := TorchRun(model=model)).save(tmp_path)
    with pytest.raises(DataError, match="used by both down.kernel and up.kernel"):
        restore_optimizer(path, ADAM, Net)
    flax = Net()
    flax.up.kernel = flax.down.kernel
    assert_paired(run, restore_optimizer(path, ADAM, flax), "down")


def test_several_optimizers(tmp_path):
    run = TorchRun()
    other = torch.optim.SGD(run.model.parameters()).state_dict()
    path = run.save(tmp_path, optimizer=[other, run.optimizer.state_dict()])
    with pytest.raises(DataError, match="'optimizer.0', 'optimizer.1'. Choose"):
        restore_optimizer(path, ADAM, Net)
    assert_paired(run, restore_optimizer(path, ADAM, Net, optimizer_key="optimizer.1"))
