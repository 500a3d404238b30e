"""What may be shared, which layout is chosen, and the advice when nothing fits."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxdata import DataError, DataWarning, checkpoints
from jaxdata.checkpoints import (
    Layout,
    Rules,
    concat,
    flattened,
    part,
    stacked,
    tied,
    transpose,
)


def numbers(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape)


W, TALL, STACK = numbers(4, 4), numbers(8, 4), numbers(2, 4, 4)


def linear(inputs=4, outputs=4, use_bias=False):
    return nnx.Linear(inputs, outputs, use_bias=use_bias, rngs=nnx.Rngs(0))


def test_only_a_real_embedding_is_shared_with_no_mark():
    state, rules = {"a.weight": W}, {"embed": "a", "head": "a"}
    checkpoints.restore(
        state, nnx.Dict(embed=nnx.Embed(4, 4, rngs=nnx.Rngs(0)), head=linear()), rules=rules
    )
    with pytest.raises(DataError, match="used by both"):
        checkpoints.restore(state, nnx.Dict(embed=linear(), head=linear()), rules=rules)


def test_a_part_of_a_tied_tensor(tmp_path):
    rules = {"x": "a", "y": part(tied("a"), 1, 2)}
    model = checkpoints.restore({"a": TALL}, {"x": TALL, "y": W}, rules=rules)
    np.testing.assert_array_equal(model["y"], TALL[4:])
    checkpoints.export(model, tmp_path / "a.pt", like={"a": TALL}, rules=rules)


MISFITS = {  # The checkpoint, the model, the rules, and what the error must and must not say.
    "no bias": ({"weight": W}, lambda: linear(use_bias=True), {}, r"zeros\(\)", None),
    "fused": ({"qk.weight": TALL}, linear, {"": "qk"}, "use part", "resized"),
    "head": ({"lm_head.weight": TALL}, linear, {"": "lm_head"}, "use resized", "use part"),
    "turned": ({"a.weight": TALL}, lambda: linear(4, 8), {"": transpose("a")}, "without tr", None),
    "square": ({"a.weight": W}, {"weight": W.reshape(4, 2, 2)}, {"": "a"}, "use transpose", None),
    "statistics": ({"a": W, "running_var": W[0]}, {"a": W}, {}, "make_with_state", "ignore"),
    "tree": ({"fc.weight": W}, {"fc": {"kernel": W}}, {}, r"\(module, \*inputs\)", None),
    "axis": ({"a": W}, {"w": W}, {"w": part("a", 0, 2, 2)}, "in torch's axes", None),
    "stacked": ({"0": W[0]}, {"w": W}, {"w": stacked("{i}", 2)}, "no axis 2 for stacked", None),
    "list": ({"a": W}, {"w": W}, {"w": concat("{a,b}")}, "give concat each path", None),
}


@pytest.mark.parametrize("name", MISFITS)
def test_advice(name):
    state, like, rules, said, unsaid = MISFITS[name]
    with pytest.raises(DataError, match=said) as error:
        checkpoints.restore(state, like, rules=rules)
    assert unsaid is None or unsaid not in str(error.value)


def test_a_plain_trees_square_kernel_is_pointed_out():
    state, like, rules = {"fc.weight": W}, {"fc": {"kernel": W}}, {"fc.kernel": "fc.weight"}
    with pytest.warns(DataWarning, match=r"give \(module, \*inputs\)"):
        checkpoints.restore(state, like, rules=rules)
    checkpoints.restore(state, like, rules=rules, layouts={"fc": "conv1d"})
    checkpoints.restore(state, like, rules={"fc.kernel": transpose("fc.weight")})


def test_a_layout_may_be_for_the_whole_stack_or_for_one_layer():
    class Experts(nnx.Linear):
        pass

    def stack(kind):
        return nnx.vmap(lambda r: kind(4, 4, use_bias=False, rngs=r))(nnx.Rngs(0).split(2))

    whole, one = ({"kernel": Layout("weight", axes=axes)} for axes in [(0, 2, 1), (1, 0)])
    by_shape = lambda _, shapes: {  # noqa: E731
        "kernel": Layout("weight", axes=(0, 2, 1), reshape_from=shapes["kernel"])
    }
    checkpoints.register(Experts, whole)
    for kind, rule in (Experts, None), *((nnx.Linear, each) for each in (whole, one, by_shape)):
        model = checkpoints.restore({"weight": STACK}, stack(kind), layouts=rule and {"": rule})
        np.testing.assert_array_equal(model.kernel[...], STACK.transpose(0, 2, 1))
    with pytest.raises(DataError, match="kernel: Layout.* where a rule stacks layers"):
        checkpoints.restore({"0.weight": W, "1.weight": W}, stack(Experts), rules={"": "{i}"})


def test_an_einsum_that_torch_mirrors(tmp_path):
    state = {"kernel": numbers(4, 2, 2), "bias": numbers(2, 2)}
    checkpoints.write(state, tmp_path / "a.pt")
    like = nnx.Einsum("BD,DNH->BNH", (4, 2, 2), (2, 2), rngs=nnx.Rngs(0))
    model = checkpoints.restore(tmp_path / "a.pt", like)
    np.testing.assert_array_equal(model.kernel[...], state["kernel"])
    np.testing.assert_array_equal(model.bias[...], state["bias"])


@pytest.mark.parametrize("streams", [{}, {"params": 1}, {"dropout": 1}])
def test_rngs_need_no_default_stream(streams):
    def make():
        return nnx.Dict(fc=linear(), head=linear(), drop=nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    model = checkpoints.restore({"fc.weight": W}, make, keep="head", rngs=nnx.Rngs(**streams))
    assert isinstance(model["drop"](W), jax.Array)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: part(["a", "b"], 0, 2), "part takes one path"),
        (lambda: transpose("a", (1, "0")), "The axes of transpose"),
        (lambda: transpose("a", (1.0, 0.0)), "The axes of transpose"),
        (lambda: flattened("a", (2, 0)), "Each number in the shape of flattened"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(DataError, match=message):
        make()


def test_rules_join_from_either_side_and_any_path_can_be_saved():
    rules = Rules({"a": "b"}, ignore="x")
    joined = {"a": "c", "d": "e"} | rules
    assert (joined, joined.ignore) == ({"a": "b", "d": "e"}, ("x",))
    rules |= Rules({"f": transpose("apply(")}, keep="y")
    assert rules.keep == ("y",)
    assert "apply(" in rules.to_json()
