"""Where the next steps could not be torch's, the user is told."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jaxdata import DataError, DataWarning
from jaxdata.checkpoints import apply, concat, resized, restore_optimizer, scaled, shifted, zeros
from tests.checkpoints.resuming import twins
from tests.checkpoints.resuming.twins import (
    BEFORE,
    CONSTANT_RATE_IS_MEANT,
    RATE,
    Net,
    TorchRun,
    schedule,
)
from tests.optional import nn, torch

pytestmark = CONSTANT_RATE_IS_MEANT
ADAM, SGD = optax.adam(RATE), optax.sgd(schedule, 0.9)
ADAMW, DECAY = optax.adamw(RATE, weight_decay=0.01), optax.add_decayed_weights(0.01)


def run_of(kind, **settings):
    matrices = kind == "Muon"
    return TorchRun(
        lambda m: getattr(torch.optim, kind)(
            [p for p in m.parameters() if p.ndim > matrices], RATE, **settings
        )
    )


def linear(*sizes):
    return nnx.Linear(*sizes, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("rule", [scaled("up.weight", 2), apply("up.weight", np.negative)])
def test_expressions_that_compute(tmp_path, rule):
    path = TorchRun().save(tmp_path)
    with pytest.raises(DataError, match=rf"up.kernel, which is made of {rule.name}\('up.weight'"):
        restore_optimizer(path, ADAM, Net, rules={"up.kernel": rule})
    mu = restore_optimizer(path, ADAM, Net, rules={"up.kernel": rule}, keep=["up.kernel"])[0].mu
    assert mu["up"]["bias"][...].all()
    assert not mu["up"]["kernel"][...].any()


def test_added_biases(tmp_path):
    rules = {"": concat("up", "down", axis=1)}
    with pytest.raises(DataError, match="bias, which is made of concat.*add 2 tensors"):
        restore_optimizer(TorchRun().save(tmp_path), ADAM, linear(8, 4), rules=rules)


def test_folded_weights(tmp_path):
    nn.utils.parametrizations.weight_norm((model := twins.torch_net()).up)
    with pytest.raises(DataError, match="up.kernel.*torch trains .*original0"):
        restore_optimizer(TorchRun(model=model).save(tmp_path), ADAM, Net)


def test_a_shift_changes_no_moment_but_does_change_decay(tmp_path):
    run, rules = TorchRun(), {"up.bias": shifted("up.bias")}
    mu = restore_optimizer(run.save(tmp_path), ADAM, Net, rules=rules)[0].mu
    np.testing.assert_array_equal(mu["up"]["bias"][...], run.moment("up.bias"))
    with pytest.warns(DataWarning, match="decays up.bias before its shift"):
        restore_optimizer(run_of("AdamW").save(tmp_path), ADAMW, Net, rules=rules)


def test_padding_starts_at_zero(tmp_path):
    run = TorchRun(model=nn.Linear(4, 4, bias=False))
    rules = {"kernel": resized("weight"), "bias": zeros()}
    with pytest.warns(DataWarning, match="such as bias: torch lacks them"):
        nu = restore_optimizer(run.save(tmp_path), ADAM, linear(4, 6), rules=rules)[0].nu
    restore_optimizer(run.save(tmp_path), ADAM, linear(4, 6), rules=rules, keep=["bias"])
    expected = np.pad(run.moment("weight", "exp_avg_sq").T, [(0, 0), (0, 2)])
    np.testing.assert_array_equal(nu["kernel"][...], expected)
    assert not nu["bias"][...].any()


@pytest.mark.parametrize(
    ("kind", "settings", "optimizer", "message"),
    [
        ("Adam", {}, SGD, "state of Adam, and the optimizer has SGD with momentum"),
        ("Adam", {}, optax.sgd(RATE), "has no moments"),
        ("Adam", {}, optax.radam(RATE), "has scale_by_radam"),
        ("Adam", {}, optax.inject_hyperparams(optax.adamax)(RATE), "has adamax"),
        ("Adam", {}, optax.lion(RATE), "has ScaleByLionState"),
        ("Adam", {"amsgrad": True}, optax.amsgrad(RATE), "AMSGrad"),
        ("SGD", {"momentum": 0.9}, ADAM, "SGD with momentum, and the optimizer has Adam"),
        ("SGD", {"momentum": 0.9}, optax.rmsprop(RATE, momentum=0.9), "has ScaleByRmsState"),
        ("SGD", {"momentum": 0.9, "dampening": 0.1}, SGD, "dampening"),
        ("SGD", {}, SGD, "SGD without momentum"),
        ("RAdam", {}, ADAM, "other than torch's Adam"),
        ("Muon", {}, SGD, "other than torch's Adam"),
    ],
)
def test_other_kinds(tmp_path, kind, settings, optimizer, message):
    with pytest.raises(DataError, match=f"run.pt.*{message}"):
        restore_optimizer(run_of(kind, **settings).save(tmp_path), optimizer, Net)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"state1": torch.zeros(4, 4, dtype=torch.uint8)}, "bitsandbytes"),
        (lambda: {"exp_avg": torch.zeros(4, 4, dtype=torch.uint8)}, "8-bit"),
        (lambda: {"exp_avg_sq": torch.zeros(4)}, "differ in shape"),
        (lambda: {"step": 2}, r"stepped \S+ 5 times and up.weight 2 times"),
        (lambda: {"step": "two"}, "no whole number"),
    ],
)
def test_odd_states(tmp_path, change, message):
    run = TorchRun()
    run.optimizer.state[run.model.up.weight].update(change())
    with pytest.raises(DataError, match=message):
        restore_optimizer(run.save(tmp_path), ADAM, Net)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.MultiSteps(optax.adam(RATE, b2=0.95), 2), "b2 is 0.95 here and 0.999 there"),
        (optax.inject_hyperparams(optax.adam)(RATE, 0.5).init(nnx.state(Net())), "b1 is 0.5"),
        (optax.nadam(RATE), "nesterov is 1"),
        (optax.adamw(RATE), "weight_decay is 0.0001 here and 0 there"),
        (optax.chain(ADAM, optax.ema(0.9)), "nothing for EmaState"),
    ],
)
def test_other_settings(tmp_path, optimizer, message):
    with pytest.warns(DataWarning, match=message):
        restore_optimizer(TorchRun().save(tmp_path), optimizer, Net)


@pytest.mark.parametrize(
    ("kind", "right", "wrong", "message"),
    [
        ("AdamW", ADAMW, ADAM, "weight_decay is 0 here and 0.01 there"),
        ("AdamW", ADAMW, optax.inject_hyperparams(optax.adam)(RATE), "weight_decay is 0 here"),
        ("AdamW", ADAMW, optax.chain(DECAY, ADAM), "use optax.adamw"),
        ("Adam", optax.chain(DECAY, ADAM), ADAMW, "chain optax.add_decayed_weights before"),
        ("SGD", optax.chain(DECAY, SGD), optax.chain(SGD, DECAY), "add_decayed_weights before"),
    ],
)
def test_decay_that_is_missing_or_in_another_place(tmp_path, kind, right, wrong, message):
    settings = {"momentum": 0.9} if kind == "SGD" else {}
    path = run_of(kind, weight_decay=0.01, **settings).save(tmp_path)
    restore_optimizer(path, right, Net)
    with pytest.warns(DataWarning, match=message):
        restore_optimizer(path, wrong, Net)


def test_decay_with_no_mask_and_with_no_momentum(tmp_path):
    run = TorchRun(lambda m: torch.optim.AdamW(twins.decay_groups(m), RATE))
    path, names = run.save(tmp_path), ["up.weight", "down.weight", "up.bias", "down.bias"]
    with pytest.warns(DataWarning, match="give it a mask"):
        restore_optimizer(path, ADAMW, Net, names=names)
    with pytest.warns(DataWarning, match="weight_decay is 0 here and 0.01 there"):
        restore_optimizer(path, optax.adamw(RATE, weight_decay=0), Net, names=names)
    path = run_of("SGD", weight_decay=0.01).save(tmp_path)
    restore_optimizer(path, optax.chain(DECAY, optax.sgd(RATE)), Net)
    with pytest.warns(DataWarning, match="weight_decay is 0 here and 0.01 there"):
        restore_optimizer(path, optax.sgd(RATE), Net)


@pytest.mark.parametrize("adam", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_a_schedule_that_is_one_step_off(tmp_path, adam):
    run, late = TorchRun(), adam(lambda step: schedule(step - 1))
    with pytest.warns(DataWarning, match="rate of 0.0177147 at step 5.*is 0.019683"):
        restore_optimizer(run.save(tmp_path), late, Net)
    restore_optimizer(run.save(tmp_path), late, Net, step=BEFORE)
    # A loop with no scheduler saves the rate of the step that it has just taken.
    early = adam(lambda step: schedule(step + 1))
    restore_optimizer(run.save(tmp_path, scheduler=None), early, Net)


def test_a_schedule_that_is_chained_by_hand(tmp_path):
    late = optax.chain(optax.scale_by_adam(), optax.scale_by_schedule(lambda n: -schedule(n - 1)))
    with pytest.warns(DataWarning, match="rate of 0.0177147 at step 5.*is 0.019683"):
        restore_optimizer(TorchRun().save(tmp_path), late, Net)


def test_groups_with_their_own_rates_need_a_partition(tmp_path):
    def two_rates(model):
        first, *rest = model.named_parameters()
        return torch.optim.Adam([{"params": [first], "lr": RATE / 10}, {"params": rest}], RATE)

    with pytest.warns(DataWarning, match="torch's groups have lr .* use optax.partition"):
        restore_optimizer(TorchRun(two_rates).save(tmp_path), ADAM, Net)


def test_a_loop_whose_step_is_not_adams(tmp_path):
    run, adam = TorchRun(), optax.adam(schedule)
    restore_optimizer(run.save(tmp_path, scheduler=None, iter_num=BEFORE - 1), adam, Net)
    with pytest.warns(DataWarning, match="taken 5 steps, but its iter_num is 900"):
        restore_optimizer(run.save(tmp_path, scheduler=None, iter_num=900), adam, Net)


def test_parameters_that_only_torch_trains(tmp_path):
    path, optimizer = (
        TorchRun().save(tmp_path),
        nnx.Optimizer(Net(), ADAM, wrt=nnx.PathContains("up")),
    )
    with pytest.warns(DataWarning, match="2 parameters that have none.*down.bias"):
        restore_optimizer(path, optimizer, Net)
    restore_optimizer(path, optimizer, Net, keep=["down"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scheduler": None}, "neither a step nor a scheduler"),
        ({"scheduler": None, "last_epoch": 3}, "neither a step nor a scheduler"),
        ({"epoch": BEFORE - 1}, "seems to count epochs"),
        ({"step": BEFORE - 1}, "its step is 4 while a scheduler has counted 5"),
    ],
)
def test_the_step_of_sgd_is_never_guessed(tmp_path, changes, message):
    path = run_of("SGD", momentum=0.9).save(tmp_path, **changes)
    with pytest.raises(DataError, match=message):
        restore_optimizer(path, SGD, Net)
    assert restore_optimizer(path, SGD, Net, step=70)[1].count == 70
    restore_optimizer(path, constant := optax.sgd(RATE, 0.9), Net)
    with pytest.warns(DataWarning, match="counts from 0"):
        restore_optimizer(path, nnx.Optimizer(Net(), constant, wrt=nnx.Param), Net)


def test_the_step_of_sgd_may_be_the_checkpoints_own(tmp_path):
    path = run_of("SGD", momentum=0.9).save(tmp_path, scheduler=None, global_step=BEFORE)
    assert restore_optimizer(path, SGD, Net)[1].count == BEFORE


def test_step_moves_schedules_and_not_the_bias_correction(tmp_path):
    path = TorchRun().save(tmp_path, scheduler={"last_epoch": 1, "base_lrs": [RATE]})
    with pytest.warns(DataWarning, match="scheduler has counted 1"):
        assert restore_optimizer(path, optax.adam(schedule), Net)[1].count == BEFORE
    state = restore_optimizer(path, optax.adam(schedule), Net, step=0)
    assert [each.count for each in state] == [BEFORE, 0]


def test_a_new_part_with_its_own_adam_counts_from_zero(tmp_path):
    def labels(tree):
        return jax.tree.map_with_path(lambda path, _: path[0].key, tree)

    optimizer = optax.partition({"up": ADAM, "down": ADAM}, labels)
    inner = restore_optimizer(TorchRun().save(tmp_path), optimizer, Net, keep=["down"]).inner_states
    assert [inner[name].inner_state[0].count for name in ("up", "down")] == [BEFORE, 0]


def test_wrong_arguments(tmp_path):
    path = (run := TorchRun()).save(tmp_path)
    with pytest.raises(DataError, match="must be an nnx.Optimizer.*not Adam"):
        restore_optimizer(path, run.optimizer, Net)
    with pytest.raises(DataError, match="model has no such parameter"):
        restore_optimizer(path, ADAM.init(nnx.state(linear(4, 4))), Net)
    injected = jax.eval_shape(optax.inject_hyperparams(optax.adam)(RATE).init, nnx.state(Net()))
    with pytest.raises(DataError, match="state is abstract"):
        restore_optimizer(path, injected, Net)
    with pytest.raises(DataError, match="holds no optimizer"):
        restore_optimizer(run.save(tmp_path, optimizer=None), ADAM, Net)
