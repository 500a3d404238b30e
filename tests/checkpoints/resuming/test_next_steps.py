"""After the move, the next ten losses are torch's."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata.checkpoints import concat, metadata, restore, restore_optimizer
from tests.checkpoints.resuming import twins
from tests.checkpoints.resuming.twins import (
    BEFORE,
    CONSTANT_RATE_IS_MEANT,
    DATA,
    RATE,
    LinenNet,
    Net,
    TorchRun,
    assert_same,
    schedule,
    train,
)
from tests.optional import nn, torch

ADAM = optax.adam(schedule)


def resumed(path, transformation=ADAM, like=Net, **options):
    model = restore(path, like, **{k: options[k] for k in options.keys() & {"rules", "key"}})
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
    return model, restore_optimizer(path, optimizer, model, **options)


def labels(parameters):
    return jax.tree.map(lambda each: "matrix" if each.ndim > 1 else "bias", parameters)


OPTIMIZERS = {
    "adam": ("Adam", {}, optax.chain(optax.clip_by_global_norm(1e9), ADAM)),
    "adamw": (
        "AdamW",
        {"betas": (0.8, 0.95), "weight_decay": 0.3},
        optax.inject_hyperparams(optax.adamw)(schedule, 0.8, 0.95, weight_decay=0.3),
    ),
    "sgd": ("SGD", {}, optax.sgd(schedule)),
    "momentum": ("SGD", {"momentum": 0.9}, optax.apply_if_finite(optax.sgd(schedule, 0.9), 3)),
    "nesterov": (
        "SGD",
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(schedule, 0.9, nesterov=True)),
    ),
}


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_each_optimizer(tmp_path, case):
    kind, settings, transformation = OPTIMIZERS[case]
    run = TorchRun(lambda m: getattr(torch.optim, kind)(m.parameters(), RATE, **settings))
    path = run.save(tmp_path)
    abstract = nnx.eval_shape(lambda: nnx.Optimizer(Net(), transformation, wrt=nnx.Param))
    optimizer = restore_optimizer(path, abstract, Net)
    assert optimizer.step[...] == BEFORE
    assert_same(train(restore(path, Net), optimizer), run.train())


def test_accumulation_and_the_given_optimizer_stays(tmp_path):
    path = (run := TorchRun()).save(tmp_path)
    model = restore(path, Net)
    given = nnx.Optimizer(model, optax.MultiSteps(ADAM, 2), wrt=nnx.Param)
    optimizer = restore_optimizer(path, given, model)
    assert optimizer.opt_state.gradient_step[...] == BEFORE
    assert_same(train(model, optimizer, DATA[BEFORE:].repeat(2, 0))[::2], run.train())
    assert not any(each.any() for each in jax.tree.leaves(given))


@pytest.mark.parametrize("given", ["transformation", "state", "abstract state"])
def test_linen_with_groups(tmp_path, given):
    run = TorchRun(lambda m: torch.optim.AdamW(twins.decay_groups(m), RATE, weight_decay=0.3))
    path, like = run.save(tmp_path), (LinenNet(), DATA[0, 0])
    parameters = restore(path, like)["params"]
    decayed = optax.adamw(schedule, weight_decay=0.3)
    optimizer = transformation = optax.partition({"matrix": decayed, "bias": ADAM}, labels)
    if given == "state":
        transformation = optax.adamw(schedule, weight_decay=0.3, mask=twins.matrices)
        optimizer = transformation.init(parameters)
    elif given == "abstract state":
        optimizer = jax.eval_shape(transformation.init, parameters)
    names = [["up.weight", "down.weight"], ["up.bias", "down.bias"]]
    state = restore_optimizer(path, optimizer, like, names=names)
    losses = twins.train_tree(
        lambda p, x: LinenNet().apply({"params": p}, x), parameters, transformation, state
    )
    assert_same(losses, run.train())


def test_linen_on_a_mesh(tmp_path):
    path = (run := TorchRun()).save(tmp_path)
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    module = LinenNet(linen.with_partitioning(linen.initializers.zeros, ("a", "b")))
    parameters = restore(path, (module, DATA[0, 0]), mesh=mesh)["params"]
    state = restore_optimizer(path, ADAM, (module, DATA[0, 0]), mesh=mesh)
    assert state[0].nu["up"]["kernel"].sharding == NamedSharding(mesh, P("a", "b"))
    losses = twins.train_tree(
        lambda p, x: LinenNet().apply({"params": p}, x), parameters, ADAM, state
    )
    assert_same(losses, run.train())


def test_equinox(tmp_path):
    path = (run := TorchRun()).save(tmp_path)
    like = {name: eqx.nn.Linear(4, 4, key=jax.random.key(0)) for name in ("up", "down")}
    state = restore_optimizer(path, ADAM, like)

    def apply(layers, x):
        return jax.vmap(layers["down"])(jnp.tanh(jax.vmap(layers["up"])(x)))

    assert_same(twins.train_tree(apply, restore(path, like), ADAM, state), run.train())


def gated_blocks():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.gate = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return x + self.up(x) * self.gate(x).tanh()

    return nn.Sequential(Gated(), Gated(), Gated())


class Stacked(nnx.Module):
    def __init__(self):
        self.fused = nnx.vmap(lambda rngs: nnx.Linear(4, 8, rngs=rngs))(nnx.Rngs(0).split(3))

    def __call__(self, x):
        for i in range(3):
            gate, up = jnp.split(x @ self.fused.kernel[i] + self.fused.bias[i][None], 2, -1)
            x = x + up * jnp.tanh(gate)
        return x


@pytest.mark.slow
def test_stacked_and_fused_on_a_mesh(tmp_path):
    path = (run := TorchRun(model=gated_blocks())).save(tmp_path)
    rules = {"fused": concat("{i}.gate", "{i}.up")}
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    model = restore(path, Stacked, rules=rules, mesh=mesh)
    sharding = NamedSharding(mesh, P(None, "a", "b"))
    model.fused.kernel.set_value(jax.device_put(model.fused.kernel[...], sharding))
    abstract = nnx.eval_shape(lambda: nnx.Optimizer(Stacked(), ADAM, wrt=nnx.Param))
    optimizer = restore_optimizer(path, abstract, model, rules=rules)
    assert optimizer.opt_state[0].nu["fused"]["kernel"].get_value().sharding == sharding
    assert_same(train(model, optimizer), run.train())


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
@CONSTANT_RATE_IS_MEANT
def test_the_optimizers_own_shardings_and_dtypes_go_first(tmp_path, axes):
    path = (run := TorchRun()).save(tmp_path)
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=(axes,) * 2)

    def make():
        model = Net()
        model.up.kernel.set_metadata(out_sharding=("a", None), optimizer_sharding=("a", "b"))
        model.down.kernel.set_metadata(out_sharding=("b", None))
        return model, nnx.Optimizer(model, optax.adam(RATE, mu_dtype="bfloat16"), wrt=nnx.Param)

    with jax.set_mesh(mesh):
        model, abstract = nnx.eval_shape(make)
        adam = restore_optimizer(path, abstract, model).opt_state[0]
    up, down = (adam.mu[name]["kernel"].get_value() for name in ("up", "down"))
    assert (up.sharding.spec, down.sharding.spec) == (P("a", "b"), P("b", None))
    np.testing.assert_array_equal(up, run.moment("up.weight").T.astype(jnp.bfloat16), strict=True)
    assert adam.count.get_value().sharding == NamedSharding(mesh, P())


@pytest.mark.parametrize("form", ["named", "flattened", "numbered"])
def test_distributed_checkpoint(tmp_path, form):
    run = TorchRun(lambda m: torch.optim.AdamW(twins.decay_groups(m), RATE, weight_decay=0.3))
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    weights, state = get_state_dict(run.model, run.optimizer, options=options)
    names = None
    if form == "numbered":
        state = run.optimizer.state_dict()
        names = ["up.weight", "down.weight", "up.bias", "down.bias"]
    saved = {"model": weights, "optim": state, "scheduler": run.scheduler.state_dict(), "epoch": 1}
    with warnings.catch_warnings(action="ignore"):  # That there is only one process.
        dcp.save({"app": saved}, checkpoint_id=tmp_path)
    found = metadata(tmp_path)
    assert (found["step"], found["epoch"], found["scheduler"]["last_epoch"]) == (BEFORE, 1, BEFORE)
    assert [group["weight_decay"] for group in found["param_groups"]] == [0.3, 0]
    transformation = optax.adamw(schedule, weight_decay=0.3, mask=twins.matrices)
    assert_same(train(*resumed(tmp_path, transformation, names=names)), run.train())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning.*", "ignore:::torch.*")
def test_lightning(tmp_path):
    lightning, losses = pytest.importorskip("lightning"), []

    class Task(lightning.LightningModule):
        def __init__(self, momentum):
            super().__init__()
            self.save_hyperparameters()
            self.net = twins.torch_net()

        def training_step(self, batch):
            losses.append((loss := ((self.net(batch[0]) - batch[1]) ** 2).mean()).item())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.net.named_parameters(), RATE, self.hparams.momentum)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, twins.factor)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=BEFORE, save_top_k=-1
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=saving, **quiet)
    trainer.fit(Task(0.9), torch.utils.data.DataLoader(torch.tensor(DATA), batch_size=None))
    path, transformation = tmp_path / f"step={BEFORE}.ckpt", optax.sgd(schedule, 0.9)
    found = metadata(path)
    assert (found["step"], found["epoch"], found["arguments"]) == (BEFORE, 0, {"momentum": 0.9})
    assert found["learning_rate"] == pytest.approx(schedule(BEFORE))
    assert_same(train(*resumed(path, transformation, rules={"": "net"})), losses[BEFORE:])
    assert_same(train(*resumed(path, transformation, key="state_dict.net")), losses[BEFORE:])
