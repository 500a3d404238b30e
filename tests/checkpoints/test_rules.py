"""Rules and their expressions, against NumPy written out by hand."""

import json
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata import DataError, DataWarning, checkpoints
from jaxdata._files.file import File
from jaxdata.checkpoints import (
    Rules,
    apply,
    concat,
    flattened,
    interleaved,
    part,
    reshaped,
    resized,
    scaled,
    shifted,
    stacked,
    tied,
    transpose,
    zeros,
)
from tests.checkpoints.oracle import assert_bit_exact
from tests.helpers import DATA, make_mesh
from tests.sizes import shrink

pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")


def noise(**shapes):
    """Arrays by name, with `__` for a dot."""
    rng = np.random.default_rng(0)
    return {n.replace("__", "."): rng.normal(size=s).astype(np.float32) for n, s in shapes.items()}


def linears(shapes):
    state = noise(
        **{f"{n}.weight": s for n, s in shapes.items()},
        **{f"{n}.bias": s[:1] for n, s in shapes.items()},
    )
    return state, *({n: state[f"{n}.{kind}"] for n in shapes} for kind in ("weight", "bias"))


def abstract(make):
    return nnx.eval_shape(lambda: make(nnx.Rngs(0)))


def shaped(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), tree)


@pytest.fixture
def both_ways(tmp_path, monkeypatch):
    """Restores from a file, through Orbax and under jit. All must agree, and export exactly."""
    shrink(monkeypatch, box_bytes=100)

    def run(state, like, rules, *, needs_original=False):
        checkpoints.write(state, source := tmp_path / "a.safetensors", overwrite=True)
        model = checkpoints.restore(source, like, rules=rules)
        checkpoints.convert(
            source, orbax := tmp_path / "orbax", like=like, rules=rules, overwrite=True
        )
        traced = jax.jit(lambda x: jax.tree.leaves(checkpoints.restore(x, like, rules=rules)))(
            state
        )
        for other in jax.tree.leaves(checkpoints.restore(orbax, like, rules=rules)), traced:
            for one, each in zip(jax.tree.leaves(model), other, strict=True):
                np.testing.assert_allclose(one, each, rtol=1e-6)
        own, variables = (like, model) if isinstance(like, tuple) else (model, None)
        ways = [
            {"like": source, "variables": orbax},
            {"like": source},
            *[{}] * (not needs_original),
        ]
        for options in ways:
            options = {"variables": variables, "rules": rules, "overwrite": True} | options
            checkpoints.export(own, tmp_path / "b.pt", **options)
            assert_bit_exact(checkpoints.read(tmp_path / "b.pt"), state)
        return model

    return run


X = noise(a=(8, 6), b=(4, 6), c=(8, 2), image=(5, 3, 2, 2))
A, B, C, IMAGE = X.values()
# The rule, the tensors that it takes, the value, and whether only the original tells its inverse.
EXPRESSIONS = {
    "concat": (concat("a", "b", sizes=(8, 4)), "ab", np.concatenate([A, B]), False),
    "concat on axis 1": (concat("a", "c", axis=-1), "ac", np.hstack([A, C]), True),
    "concat by head": (
        concat("a", "b", groups=2),
        "ab",
        np.vstack([A[:4], B[:2], A[4:], B[2:]]),
        True,
    ),
    "parts": (
        concat(part("a", 1, (2, 4), 1), part("a", 0, (2, 4), 1), axis=1),
        "a",
        np.roll(A, 4, 1),
        True,
    ),
    "parts by head": (
        concat(*(part("a", i, 2, groups=4) for i in (1, 0))),
        "a",
        np.vstack([A[1::2], A[::2]]),
        False,
    ),
    "transpose": (transpose("a"), "a", A.T, False),
    "heads": (transpose("a"), "a", A.T.reshape(6, 2, 4), True),
    "axes": (transpose("image", (2, 3, 1, 0)), ["image"], IMAGE.transpose(2, 3, 1, 0), False),
    "flattened": (flattened("a", (2, 3, 1)), "a", A[:, [0, 3, 1, 4, 2, 5]], False),
    "patches": (
        flattened("image", (3, 2, 2)),
        ["image"],
        np.moveaxis(IMAGE, 1, 3).reshape(5, 12),
        True,
    ),
    "reshaped": (reshaped("image", (5, 12)), ["image"], IMAGE.reshape(5, 12), True),
    "interleaved": (interleaved("a", 1), "a", A[[0, 4, 1, 5, 2, 6, 3, 7]], False),
    "pairs to halves": (interleaved("a", 1, inverse=True), "a", A[[0, 2, 4, 6, 1, 3, 5, 7]], False),
    "interleaved heads": (interleaved("a", 2), "a", A[[0, 2, 1, 3, 4, 6, 5, 7]], False),
    "shifted": (shifted("a", 1), "a", A + 1, True),
    "scaled": (scaled("a", 0.3), "a", A * np.float32(0.3), True),
    "padded": (resized("a"), "a", np.pad(A, [(0, 3), (0, 0)]), True),
    "cut": (resized("a", 4, axis=1), "a", A[:, :4], True),
    "zeros": (concat("b", zeros()), "b", np.vstack([B, 0 * B]), False),
    "nested": (
        transpose(concat(interleaved("a", 2), scaled("b", 2))),
        "ab",
        np.vstack([A[[0, 2, 1, 3, 4, 6, 5, 7]], 2 * B]).T,
        True,
    ),
    "apply": (apply("a", lambda x: -x.T, lambda x: -x.T), "a", -A.T, True),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_each_expression_in_both_directions(both_ways, name):
    rule, names, expected, needs_original = EXPRESSIONS[name]
    state, like = {each: X[each] for each in names}, shaped({"w": expected})
    model = both_ways(state, like, {"w": rule}, needs_original=needs_original)
    np.testing.assert_array_equal(model["w"], expected)


@given(st.sampled_from(sorted(EXPRESSIONS)), st.data())
def test_any_box_is_that_slice_of_the_whole(name, data):
    rule, names, expected, _ = EXPRESSIONS[name]
    state = {each: X[each] for each in names}
    tensor = checkpoints.plan(state, like=shaped({"w": expected}), rules={"w": rule})[0].tensor
    ends = (
        sorted(data.draw(st.sets(st.integers(0, n), min_size=2, max_size=2)))
        for n in expected.shape
    )
    box = tuple(slice(*each) for each in ends)
    np.testing.assert_array_equal(tensor.read(box), expected[box])
    np.testing.assert_array_equal(tensor.read_in_order(box), expected[box])


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_wide_matrices_are_transposed_in_tiles(dtype):
    state = {
        f"{i}.w": x.astype(dtype) for i, x in enumerate(noise(a=(300, 512), b=(300, 512)).values())
    }
    like = {"w": jax.ShapeDtypeStruct((2, 512, 300), dtype)}
    model = checkpoints.restore(state, like, rules={"w": transpose("{i}.w")})
    np.testing.assert_array_equal(model["w"], np.stack([x.T for x in state.values()]))


def test_a_bias_follows_its_weights_output_axis(both_ways):
    state, w, b = linears({"p": (4, 6), "q": (4, 6), "flat": (6, 6), "rope": (4, 4)})
    state |= noise(conv1d__weight=(4, 8), conv1d__bias=(8,))
    sizes = {"sum": (12, 4), "flat": (6, 6), "rope": (4, 4), "left": (4, 4), "right": (4, 4)}
    like = abstract(lambda r: nnx.Dict({n: nnx.Linear(*s, rngs=r) for n, s in sizes.items()}))
    rules = {
        "sum": concat("p", "q", axis=1),
        "flat": flattened("flat", (2, 3)),
        "rope": interleaved("rope", 1),
        "left": transpose(part("conv1d", 0, 2, axis=1)),
        "right": transpose(part("conv1d", 1, 2, axis=1)),
    }
    model = both_ways(state, like, rules, needs_original=True)
    np.testing.assert_array_equal(model["sum"].bias[...], b["p"] + b["q"])
    np.testing.assert_array_equal(model["flat"].bias[...], b["flat"])
    np.testing.assert_array_equal(model["flat"].kernel[...], w["flat"].T[[0, 3, 1, 4, 2, 5]])
    np.testing.assert_array_equal(model["rope"].bias[...], b["rope"][[0, 2, 1, 3]])
    np.testing.assert_array_equal(model["right"].bias[...], state["conv1d.bias"][4:])
    np.testing.assert_array_equal(model["right"].kernel[...], state["conv1d.weight"][:, 4:])


def stack_of(count, make):
    return lambda rngs: nnx.vmap(make)(rngs.split(count))


def test_experts_are_stacked_inside_stacked_layers(both_ways):
    state, w, _ = linears({f"h.{i}.moe.{e}": (4, 4) for i in range(3) for e in range(3)})
    experts = stack_of(3, lambda r: nnx.Linear(4, 4, rngs=r))
    like = abstract(lambda r: nnx.Dict(blocks=stack_of(3, lambda r: nnx.Dict(moe=experts(r)))(r)))
    model = both_ways(state, like, {"blocks.moe": "h.{i}.moe.{e}"})
    np.testing.assert_array_equal(model["blocks"]["moe"].kernel[2, 1], w["h.2.moe.1"].T)
    same_names = both_ways(
        {n.replace("h.", "blocks."): x for n, x in state.items()}, like, {}, needs_original=True
    )
    np.testing.assert_array_equal(same_names["blocks"]["moe"].kernel[2, 1], w["h.2.moe.1"].T)


def test_experts_that_torch_has_stacked_and_fused_too(both_ways):
    state = noise(experts__gate_up_proj=(3, 8, 4))
    expert = stack_of(3, lambda r: nnx.Linear(4, 4, use_bias=False, rngs=r))
    like = abstract(lambda r: nnx.Dict(gate=expert(r), up=expert(r)))
    rules = {n: part("experts.gate_up_proj", i, 2, axis=1) for i, n in enumerate(["gate", "up"])}
    model = both_ways(state, like, rules, needs_original=True)
    np.testing.assert_array_equal(model["up"].kernel[1], state["experts.gate_up_proj"][1, 4:].T)


@pytest.mark.parametrize("axis", [0, 1])
def test_linen_scan_on_any_axis_over_every_second_layer(both_ways, axis):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            x = jnp.tanh(linen.Dense(4)(x))
            return linen.Dense(4)(x), None

    state, w, b = linears({f"net.{i}": (4, 4) for i in range(8)})
    scanned = linen.scan(
        Block, variable_axes={"params": axis}, split_rngs={"params": True}, length=4
    )()
    rules = {"Dense_0": stacked("net.{2*i}", axis), "params.Dense_1": stacked("net.{2*i+1}", axis)}
    variables = both_ways(state, (scanned, x := np.ones(4, np.float32), None), rules)
    output = scanned.apply(variables, x, None)[0]
    for i in range(8):
        x = (np.tanh, np.asarray)[i % 2](w[f"net.{i}"] @ x + b[f"net.{i}"])
    np.testing.assert_allclose(output, x, rtol=1e-4)


@pytest.mark.parametrize("form", ["fused", "separate", "a Linear for each head"])
def test_attention_with_grouped_queries(both_ways, form):
    _, w, b = linears({"q": (8, 8), "k": (4, 8), "v": (4, 8), "o": (8, 8)})
    modules, rules = {f"{n}_proj": (w[n], b[n]) for n in "qkvo"}, {}
    if form == "fused":
        fused = tuple(np.concatenate([each[n] for n in "qkv"]) for each in (w, b))
        modules = {"qkv": fused, "o_proj": modules["o_proj"]}
        rules = {n: part("qkv", i, (8, 4, 4)) for i, n in enumerate(["query", "key", "value"])}
    elif form != "separate":
        heads = zip(*(np.split(each, 4) for each in modules.pop("q_proj")), strict=True)
        modules |= {f"heads.{h}": each for h, each in enumerate(heads)}
        rules = {"query": "heads.{h}"}
    state = {
        f"{n}.{k}": x
        for n, pair in modules.items()
        for k, x in zip(("weight", "bias"), pair, strict=True)
    }
    like = abstract(lambda r: nnx.MultiHeadAttention(4, 8, num_kv_heads=2, decode=False, rngs=r))
    model = both_ways(state, like, rules, needs_original=True)
    x = noise(x=(1, 5, 8))["x"]
    q, k, v = ((x @ w[n].T + b[n]).reshape(1, 5, -1, 2) for n in "qkv")
    expected = jax.nn.dot_product_attention(q, k, v).reshape(1, 5, 8) @ w["o"].T + b["o"]
    np.testing.assert_allclose(model(x), expected, atol=1e-3)


@pytest.mark.parametrize("kernel", ["DNH", "NDH", "HND", "NHD"])
def test_einsum_finds_its_head_axes_in_any_order(both_ways, kernel):
    state = noise(weight=(16, 4))
    result = "".join(each for each in kernel if each != "D")
    like = abstract(lambda r: nnx.Einsum(f"BD,{kernel}->B{result}", (4, 4, 4), rngs=r))
    x = noise(x=(3, 4))["x"]
    np.testing.assert_allclose(
        both_ways(state, like, {})(x).reshape(3, 16), x @ state["weight"].T, atol=1e-5
    )


def test_an_einsum_over_experts_takes_a_linear_for_each(both_ways):
    state, w, _ = linears({f"e.{e}": (4, 4) for e in range(4)})
    state = {name: x for name, x in state.items() if "weight" in name}
    for equation in "BD,EDF->BEF", "BED,EDF->BEF":
        like = abstract(lambda r, equation=equation: nnx.Einsum(equation, (4, 4, 4), rngs=r))
        np.testing.assert_array_equal(both_ways(state, like, {"": "e.{e}"}).kernel[2], w["e.2"].T)


def test_the_longest_key_wins_and_a_literal_beats_a_field(both_ways):
    state = noise(m__0__w=2, m__1__w=2, last=2, m__v=2)
    like = shaped(
        {"0": {"w": np.ones(2)}, "1": {"w": np.ones(2)}, "2": {"w": np.ones(2)}, "v": np.ones(2)}
    )
    model = both_ways(state, like, {"2.w": "last", "{i}.w": "m.{i}.w", "": "m"})
    np.testing.assert_array_equal(model["2"]["w"], state["last"])
    np.testing.assert_array_equal(model["v"], state["m.v"])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"x": part("a", 0, 4), "y": part("a", 1, 4)}, r"a\[4:8\] is used by no parameter"),
        ({"x": part("a", 0, 4), "y": part("a", 0, 4)}, r"a\[0:2\] is used by both x and y"),
        (
            {"x": part("a", 0, 3), "y": part("a", 1, 3)},
            r"axis 0 of \(8, 6\) does not have the parts 3",
        ),
        ({"x": part("a", 0, (1, 3)), "y": "a"}, "does not have the parts"),
        ({"x": "a", "y": part("a", 0, 4, axis=2)}, "has no axis 2"),
        ({"x": "a", "z": "a"}, "the model does not have:\n  'z'"),
        ({"x": "a.{i}", "y": "a"}, "Missing from the checkpoint:\n  a.0"),
        ({"x": "a.*"}, "no glob"),
        ({"{x,y}": "{a,b,c}"}, "as many and as long"),
        ({"x": len}, "use apply"),
        ({"x": apply("a", lambda x: x), "y": zeros()}, r"returned \(8, 6\), and must return"),
    ],
)
def test_rules_that_do_not_fit(rules, message):
    with pytest.raises(DataError, match=message):
        checkpoints.restore({"a": A}, shaped({"x": A[:2], "y": A[:2]}), rules=rules)


def test_a_tensor_serves_twice_only_if_tied_and_must_then_stay_equal(tmp_path):
    like, rules = shaped({"x": A, "y": A.T}), {"x": "a", "y": transpose("a")}
    with pytest.raises(DataError, match=r"a is used by both x and y(.|\n)*tied\(path\)"):
        checkpoints.restore({"a": A}, like, rules=rules)
    model = checkpoints.restore({"a": A}, like, rules=(rules := rules | {"x": tied("a")}))
    checkpoints.export(model, tmp_path / "a.pt", rules=rules)
    with pytest.raises(DataError, match="a is one tensor in torch, but x and y now differ"):
        checkpoints.export(model | {"y": model["y"] + 1}, tmp_path / "b.pt", rules=rules)


def test_what_has_no_inverse_is_not_exported(tmp_path):
    with pytest.raises(DataError, match="without its inverse"):
        checkpoints.export({"w": A}, tmp_path / "a.pt", like={"a": A}, rules={"w": apply("a", abs)})
    with pytest.raises(DataError, match="b is no longer zero"):
        checkpoints.export({"a": A, "b": B}, tmp_path / "a.pt", like={"a": A}, rules={"b": zeros()})


def test_a_trained_shift_is_undone_and_a_shifted_bias_is_pointed_out(tmp_path):
    state, like = noise(weight=4, bias=4), abstract(lambda r: nnx.LayerNorm(4, rngs=r))
    with pytest.warns(DataWarning, match="shifted adds to bias too"):
        checkpoints.restore(state, like, rules={"": shifted("")})
    model = checkpoints.restore(state, like, rules=(rules := {"scale": shifted("weight")}))
    model.scale[...] = model.scale[...].at[0].set(3)
    checkpoints.export(model, tmp_path / "a.pt", like=state, rules=rules)
    np.testing.assert_array_equal(
        checkpoints.read(tmp_path / "a.pt")["weight"], [2, *state["weight"][1:]]
    )


def test_a_square_matrix_of_an_unknown_layer_is_not_guessed():
    state, like = (
        noise(fc__weight=(4, 4), fc__bias=4),
        shaped({"fc": {"w": np.eye(4), "b": np.ones(4)}}),
    )
    with pytest.raises(DataError, match="Missing from the checkpoint:\n  fc.w"):
        checkpoints.restore(state, like)
    model = checkpoints.restore(state, like, rules={"fc": transpose("fc")})
    np.testing.assert_array_equal(model["fc"]["w"], state["fc.weight"].T)
    np.testing.assert_array_equal(model["fc"]["b"], state["fc.bias"])


def test_an_error_folds_layers_and_prints_rules_that_work():
    state, _, _ = linears(
        {f"h.{i}.{n}": s for i in range(12) for n, s in {"fc1": (8, 4), "fc2": (4, 8)}.items()}
    )

    def block(rngs):
        return nnx.Dict(a=nnx.Linear(4, 8, rngs=rngs), b=nnx.Linear(8, 4, rngs=rngs))

    like = abstract(lambda r: nnx.Dict(blocks=nnx.List(block(r) for _ in range(12))))
    with pytest.raises(DataError) as error:
        checkpoints.restore(state, like)
    lines = str(error.value).splitlines()
    assert len(lines) < 15
    assert "  h.{i}.fc1.{weight,bias}  (i = 0 to 11)" in lines
    rules = json.loads("{" + "".join(x for x in lines if x.startswith('  "')).rstrip(",") + "}")
    assert rules == {"blocks.{i}.a": "h.{i}.fc1", "blocks.{i}.b": "h.{i}.fc2"}
    checkpoints.restore(state, like, rules=rules)


def test_an_error_prints_no_rule_that_is_a_toss_up():
    state, _, _ = linears({"left": (4, 4), "right": (4, 4)})
    like = abstract(lambda r: nnx.Dict(a=nnx.Linear(4, 4, rngs=r), b=nnx.Linear(4, 4, rngs=r)))
    with pytest.raises(DataError, match="# 'a' is one of") as error:
        checkpoints.restore(state, like)
    assert '"a":' not in str(error.value)


def test_one_string_is_one_glob():
    assert checkpoints.Conventions(ignore="mask*", keep="head").ignore == ("mask*",)
    with pytest.raises(DataError, match="Unused by the model:\n  b\n"):
        checkpoints.restore({"a": A, "b": B, "mask": C}, {"a": A}, ignore="mask*")


STORED = Rules(
    {"blocks.qkv": concat("h.{i}.q", part(transpose("h.{i}.kv"), 0, (4, 4)), axis=0), "tok": "wte"},
    ignore=["pooler.*"],
    keep=["head"],
)


def test_rules_print_as_python_pickle_and_open_from_version_1(tmp_path):
    STORED.save(tmp_path / "rules.json")
    assert (tmp_path / "rules.json").read_text() == (DATA / "rules_v1.json").read_text()
    printed = eval(repr(STORED), dict(vars(checkpoints)))
    for again in (
        printed,
        pickle.loads(pickle.dumps(STORED)),
        checkpoints.load_rules(DATA / "rules_v1.json"),
    ):
        assert (again, again.ignore, again.keep) == (STORED, ("pooler.*",), ("head",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"w": "print('hello')"}, "print is none of concat"),
        ({"w": "part('a', open('x'), 2)"}, "open is none of"),
        ({"w": "part('a', 5, 2)"}, "rules.json: There is no part 5.* rule for 'w'"),
        ({"w": "part('a'"}, "rules.json: The rule for 'w' cannot be read"),
        ({"w": ["a"]}, "the rule for 'w' is no string"),
        ({"version": 2, "rules": {}}, "Upgrade jaxdata"),
    ],
)
def test_a_rules_file_runs_nothing(tmp_path, content, message):
    (tmp_path / "rules.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match=message):
        checkpoints.load_rules(tmp_path / "rules.json")


def make():
    return {"w": jnp.zeros((6, 8))}


def test_the_commands_take_a_rules_file(tmp_path, command):
    checkpoints.write({"a": A}, source := tmp_path / "a.pt")
    (rules := tmp_path / "rules.json").write_text(json.dumps({"w": "transpose('a')"}))
    model, run = f"{__name__}:make", tmp_path / "run"
    assert command("convert", source, run, "--like", model, "--rules", rules, "--step", 3)[0] == 0
    np.testing.assert_array_equal(checkpoints.read(run / "3")["w"], A.T)
    assert (
        command("export", run / "3", tmp_path / "b.pt", "--model", model, "--rules", rules)[0] == 0
    )
    assert_bit_exact(checkpoints.read(tmp_path / "b.pt"), {"a": A})


FUSED = {
    "w": transpose(concat(interleaved("{i}.q", 8), part("{i}.kv", 1, 2), part("{i}.kv", 0, 2)))
}


@pytest.fixture
def layers_file(tmp_path):
    q, kv = noise(q=(512, 2048), kv=(512, 2048)).values()
    state = {f"{i}.{name}": x for i in range(4) for name, x in {"q": q, "kv": kv}.items()}
    checkpoints.write(state, tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors"


@pytest.mark.parametrize("axis", range(4))
def test_a_slice_reads_only_its_own_bytes(layers_file, monkeypatch, axis):
    like = {"w": jax.ShapeDtypeStruct((4, 2048, 16, 64), np.float32)}
    tensor = checkpoints.plan(layers_file, like=like, rules=FUSED)[0].tensor
    sizes, read_into = [], File.read_into

    def counted(file, ranges):
        sizes.extend(buffer.nbytes for _, buffer in ranges)
        read_into(file, ranges)

    monkeypatch.setattr(File, "read_into", counted)
    quarter = tensor.read(
        [slice(n // 4 if a == axis else None) for a, n in enumerate(tensor.shape)]
    )
    assert sum(sizes) == quarter.nbytes == tensor.nbytes // 4


def test_stacked_and_fused_parameters_stream_and_shard(layers_file, tmp_path, monkeypatch):
    sharding = NamedSharding(make_mesh((4, 2)), P("model", None, "data"))
    like = {"w": jax.ShapeDtypeStruct((4, 2048, 16, 64), np.float32, sharding=sharding)}
    shrink(monkeypatch, box_bytes=1 << 19)
    tracemalloc.start()
    checkpoints.convert(layers_file, tmp_path / "orbax", like=like, rules=FUSED)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6  # A third of the parameter.
    model = checkpoints.restore(layers_file, like, rules=FUSED)
    assert model["w"].sharding == sharding
    np.testing.assert_array_equal(model["w"], checkpoints.read(tmp_path / "orbax")["w"])
