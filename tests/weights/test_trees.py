"""What may stand in a parameter tree, and what comes back."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxdata import DataError, DataWarning, checkpoints, weights
from tests.optional import torch

W = np.arange(3, dtype="f4")


@pytest.mark.parametrize(
    "tree",
    [
        {"layers": [W, None, W + 1, None]},
        [(W, W + 1), (), {}, (W + 2, None)],
        {"params": {"w": W, "bias": None}, "batch_stats": {}},
        {("dense", 0): W},
    ],
)
def test_the_nesting_comes_back_whole(tmp_path, tree):
    weights.fit([tree], token_size=4).save(tmp_path / "t.json")
    tokenizer = weights.load_tokenizer(tmp_path / "t.json")
    decoded = tokenizer.decode(tokenizer.encode(tree))
    assert jax.tree.structure(decoded) == jax.tree.structure(tree)
    np.testing.assert_allclose(jax.tree.leaves(decoded), jax.tree.leaves(tree), atol=1e-6)


def test_what_is_left_out_keeps_its_place_only_in_a_list():
    tree = {"a": [W, W], "b": [W], "c": {"w": W, "bias": None}}
    tokenizer = weights.fit([tree], include="a.1")
    assert jax.tree.map(len, tokenizer.decode(tokenizer.encode(tree))) == {"a": [None, 3]}


def test_adapters_go_back_into_a_model_with_dropout():
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(
            nnx.LoRALinear(3, 4, lora_rank=2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    model, other = make(0), make(1)
    tokenizer = weights.fit([model, other], token_size=4, include="*lora_*")
    nnx.update(model, tokenizer.decode(tokenizer.encode(other)))
    np.testing.assert_allclose(*(m.layers[0].lora.lora_a[...] for m in (model, other)), atol=1e-6)
    assert weights.fit([{"student": model, "teacher": nnx.state(other)}]).num_tokens == 8


def test_torch_tensors_in_memory(tmp_path):
    model = torch.nn.Linear(3, 2).bfloat16()
    torch.save(model.state_dict(), tmp_path / "a.pt")
    expected = weights.fit(tmp_path, token_size=4)
    for tree in (model.state_dict(), dict(model.named_parameters())):
        assert weights.fit([tree], token_size=4).entries == expected.entries
        np.testing.assert_array_equal(expected.encode(tree), expected.encode(tmp_path / "a.pt"))
    views = {"column": torch.eye(3)[:, 1], "one": torch.eye(3)[:1, 0], "scalar": torch.tensor(2)}
    tokenizer = weights.fit([views])
    for name, value in tokenizer.decode(tokenizer.encode(views)).items():
        np.testing.assert_allclose(value, views[name].numpy(), atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "resnet",
        object,
        lambda: jax.random.key(0),
        lambda: jax.ShapeDtypeStruct((3,), "f4"),
        lambda: torch.ones(3, device="meta"),
    ],
)
def test_a_leaf_that_is_no_array_is_named(make):
    tree = {"w": W, "odd": make()}
    with pytest.raises(DataError, match="Tree 0: 'odd' is not an array"):
        weights.fit([tree])
    with pytest.raises(DataError, match="'odd' is not an array"):
        weights.fit([{"w": W, "odd": W}]).encode(tree)
    assert weights.fit([tree], exclude="odd").encode(tree).shape == (1, 8192)


def test_a_key_that_cannot_be_saved_is_refused():
    with pytest.raises(DataError, match="strings or ints"):
        weights.fit([{b"w": W}])


def test_a_variance_is_one_without_its_mean_too():
    tree = {"bn": {"mean": W, "var": W + 1}}
    assert weights.fit([tree], exclude="*mean").entries[0] == weights.fit([tree]).entries[1]


def test_a_slightly_negative_variance_is_not_decoded_as_zero():
    bad = {"running_var": np.array([1, -0.01, 2], "f4")}
    with pytest.raises(DataError, match="negative variance"):
        weights.fit([bad])
    with pytest.raises(DataError, match="negative variance"):
        weights.fit([{"running_var": W}]).encode(bad)


@pytest.mark.parametrize("dtype", ["i1", "?", "c8"])
def test_constants_that_differ_are_not_lost_silently(dtype):
    zoo = [{"w": W, "q": (W * n).astype(dtype), "steps": np.array(n)} for n in (1, 1, 0)]
    with pytest.warns(DataWarning, match="Tree 2: 'q' differs") as caught:
        weights.fit(zoo)
    assert len(caught) == 1
    weights.fit([zoo[0], zoo[1] | {"steps": np.array(7)}])


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_glob_that_matches_nothing_is_pointed_out(option):
    with pytest.warns(DataWarning, match=f"{option} has 'lroa"):
        weights.fit([{"a": W, "b": W}], **{option: ["a", "lroa*"]})


@pytest.mark.parametrize(
    "option",
    [
        {"fill_value": None},
        {"fill_value": "pad"},
        {"variance_floor": np.nan},
        {"variance_floor": -1},
        {"include": None},
        {"exclude": [1]},
        {"key": "ema"},
    ],
)
def test_bad_options(option):
    with pytest.raises(DataError, match=next(iter(option))):
        weights.fit([{"ema": {"w": W}, "model": {"w": W}}], **option)


@pytest.mark.parametrize("tree", [{"layers": [W, W + 1]}, [{"w": W}, {"w": W + 1}]])
def test_the_command_decodes_lists_to_their_own_names(command, tmp_path, tree):
    tokenizer = weights.fit([tree], token_size=4)
    saved, tokens, back = (tmp_path / name for name in ("t.json", "t.npy", "back.safetensors"))
    tokenizer.save(saved)
    np.save(tokens, tokenizer.encode(tree))
    assert command("weights", "decode", saved, tokens, back)[0] == 0
    assert sorted(checkpoints.read(back)) == sorted(tokenizer.names)
