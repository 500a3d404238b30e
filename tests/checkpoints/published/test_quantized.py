import time

import ml_dtypes
import numpy as np
import pytest

from jaxdata import DataError
from jaxdata._tensors.lazy import InMemory
from jaxdata.checkpoints._published.derived import (
    derived_weights,
    refuse_codes,
    refuse_other_schemes,
)
from tests.checkpoints.published.lazies import assert_gives, lazy, under_jit
from tests.optional import torch

FP8 = ml_dtypes.float8_e4m3fn


def codes(*shape, dtype=FP8):
    return (
        np.random.default_rng(0).uniform(0 if dtype == np.uint8 else -99, 99, shape).astype(dtype)
    )


def scales(*shape):
    return np.random.default_rng(1).uniform(0.5, 2, shape).astype(np.float32)


def config(method="fp8", **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


def derive(state, config=None):
    return derived_weights(lazy(state), config, "m.pt")


@pytest.mark.parametrize("experts", [(), (3,)])
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "uint8", "float8_e8m0fnu"])
def test_fp8_blocks_equal_transformers(experts, kind):
    q = (torch.randn(*experts, 12, 20) * 50).to(torch.float8_e4m3fn)
    s = torch.rand(*experts, 2, 4) + (120 + 9 * torch.rand(2, 4) if kind == "uint8" else 0.1)
    s = s.to(getattr(torch, kind))
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    expected = Fp8Dequantize(None)._dequantize_one(q, s, torch.float32)
    found = derive({"up": q, "up_scale_inv": s}, config(weight_block_size=[6, 5]))["up"]
    assert (found.how, found.store) == ("dequantized from fp8", None)
    assert_gives(found.tensor, expected)


@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"])
def test_ragged_blocks_take_their_size_from_the_config_and_a_box_reads_only_its_own(name):
    q, s = codes(12, 20), scales(2, 3)
    tensors = lazy({"fc.weight": q, f"fc.{name}": s})
    nested = {"text_config": config(weight_block_size=[8, 8])}
    tensor = derived_weights(tensors, nested, "m.pt")["fc.weight"].tensor
    assert [each.reads for each in tensors.values()] == [[], []]
    tensor.read_box((slice(8, 10), slice(7, 10)))
    assert [each.reads for each in tensors.values()] == [[6], [2]]
    assert tensor.checks() == [each.check for each in tensors.values()]
    assert_gives(tensor, q.astype(np.float32) * np.kron(s, np.ones((8, 8), np.float32))[:12, :20])
    traced = under_jit(lambda x: derived_weights(x, nested, "")["fc.weight"].tensor, tensors)
    np.testing.assert_array_equal(traced, tensor.read())


@pytest.mark.parametrize(
    ("shape", "stored", "meant"),
    [
        ((3, 4), (), (1, 1)),
        ((3, 4), (1,), (1, 1)),
        ((3, 4), (3,), (3, 1)),
        ((4, 4), (4, 1), (4, 1)),
        ((2, 4, 4), (2,), (2, 1, 1)),
        ((2, 3, 4), (2, 3), (2, 3, 1)),
        ((2, 4, 4), (2, 1, 4), (2, 1, 4)),
        ((3, 8), (1, 2), (1, 2)),
        ((8, 16), (2, 2), (2, 2)),
    ],
)
def test_layouts_that_need_no_config(shape, stored, meant):
    q, s = codes(*shape), scales(*stored)
    full = np.kron(s.reshape(meant), np.ones(np.array(shape) // meant, np.float32))
    assert_gives(derive({"w": q, "w_scale": s})["w"].tensor, q.astype(np.float32) * full)


TWO_SIZES = {"a": {"weights": {"group_size": 6}}, "b": {"weights": {"group_size": 8}}}


@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        ((12,), None),
        ((2, 2), None),
        ((3,), None),
        ((2, 2), config(weight_block_size=[4, 4])),
        ((12, 2), config("compressed-tensors", config_groups=TWO_SIZES)),
    ],
)
def test_an_unclear_layout_is_not_guessed(stored, settings):
    state = {"w": codes(12, 12), "w_scale": scales(*stored)}
    assert derive(state, settings) == {}
    with pytest.raises(DataError, match="'w' in m.pt holds quantized.*not clear"):
        refuse_codes("w", lazy(state), settings, "m.pt")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "symmetric"), [("int", True), ("int", False), ("float", True)], ids=str
)
@pytest.mark.parametrize(
    ("layout", "grid"),
    [
        ({"strategy": "tensor"}, (1,)),
        ({"strategy": "channel"}, (10, 1)),
        ({"strategy": "group", "group_size": 6}, (10, 2)),
        ({"strategy": "block", "block_structure": [4, 8]}, (3, 2)),
    ],
)
def test_compressed_tensors(kind, symmetric, layout, grid):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import NaiveQuantizationCompressor as Compressor

    weights = library.QuantizationArgs(num_bits=8, type=kind, symmetric=symmetric, **layout)
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights)
    state = {"weight": torch.randn(10, 12), "weight_scale": torch.rand(grid) / 20 + 0.02}
    state["weight_zero_point"] = torch.randint(-9, 9, grid).to(torch.int8) * (not symmetric)
    state = Compressor.compress(state, scheme)
    settings = library.QuantizationConfig(config_groups={"a": scheme}, format="naive-quantized")
    found = derive(state, {"quantization_config": settings.model_dump(mode="json")})["weight"]
    assert set(found.stored) == set(state)
    assert_gives(found.tensor, Compressor.decompress(state, scheme)["weight"])


def test_bitsandbytes_has_a_scale_for_each_row_and_refuses_tiles():
    q, largest = codes(4, 4, dtype=np.int8), scales(4)
    state = {"fc.weight": q, "fc.SCB": largest, "fc.weight_format": np.array(0, np.uint8)}
    found = derive(state, config("bitsandbytes", load_in_8bit=True))["fc.weight"]
    assert found.stored == tuple(state)
    assert_gives(found.tensor, q * largest[:, None] / 127, 1e-6)
    with pytest.raises(DataError, match="tiled order"):
        derive(state | {"fc.weight_format": np.array(2, np.uint8)})["fc.weight"].tensor.read()


def test_mxfp4_equals_transformers():
    blocks = torch.randint(256, (2, 5, 3, 16), dtype=torch.uint8)
    exponents = torch.randint(118, 135, (2, 5, 3), dtype=torch.uint8)
    from transformers.integrations.mxfp4 import dequantize_convertops

    tensors = lazy({"e.down_proj_blocks": blocks, "e.down_proj_scales": exponents})

    def unpacked(tensors):
        return derived_weights(tensors, config("mxfp4"), "m.pt")["e.down_proj"].tensor

    unpacked(tensors).read_box((slice(1, 2), slice(33, 40), slice(0, 2)))
    assert [each.reads for each in tensors.values()] == [[32], [2]]
    assert set(unpacked(tensors).checks()) == {each.check for each in tensors.values()}
    assert_gives(unpacked(tensors), dequantize_convertops(blocks, exponents, torch.float32))
    np.testing.assert_array_equal(under_jit(unpacked, tensors), unpacked(tensors).read())


def test_each_scale_of_activations_is_claimed_once_and_trained_ones_are_left():
    state = {f"attn.{x}.weight": codes(4, 4) for x in "kv"}
    names = ["k.weight_scale", "v.weight_scale", "k.input_scale", "k_scale", "v_scale"]
    state |= {f"attn.{name}": scales() for name in names}
    found = derive(state | {"attn.q_scale": scales(4)})
    assert sorted(name for each in found.values() for name in each.stored) == sorted(state)


INT8, BYTES, WORDS = (codes(4, 4, dtype=each) for each in (np.int8, np.uint8, np.int32))


@pytest.mark.parametrize(
    ("state", "settings"),
    [
        ({"weight": INT8}, None),
        ({"weight": INT8, "weight_scales": scales(4)}, None),
        ({"weight": INT8, "weight_scale": scales(1)}, config("quark")),
        ({"weight": INT8, "weight_scale_inv": scales(4, 1)}, config(expert_dtype="fp4")),
        ({"weight": INT8, "weight_scale": BYTES[:, :1]}, None),
        ({"weight": INT8, "weight_scale": scales(4, 2), "weight_g_idx": WORDS[0]}, None),
        ({"weight": INT8, "weight_scale": scales(1), "pre_quant_scale": scales(4)}, None),
        ({"weight": BYTES, "weight_scale": scales(1)}, None),
        ({"weight": WORDS, "scales": scales(4, 1)}, None),
        ({"weight": codes(4, 4)}, config()),
        ({"weight": codes(4, 4), "scale_weight": scales()}, None),
        ({"table": codes(4, 4), "table_quantizer.amax": scales()}, None),
        ({"weight": scales(4, 4), "weight_scale_inv": scales()}, None),
        ({"weight": scales(8, 1), "weight.absmax": scales(1)}, None),
    ],
)
def test_codes_of_other_schemes_are_neither_derived_nor_cast(state, settings):
    state = {f"fc.{name}": value for name, value in state.items()}
    assert derive(state, settings) == {}
    with pytest.raises(DataError, match="m.pt .*quantized"):
        refuse_codes(next(iter(state)), lazy(state), settings, "m.pt")


def test_masks_ids_counters_and_plain_fp8_may_be_cast():
    state = {
        "attn.bias": BYTES[None, None],
        "attn.causal_mask": BYTES,
        "attn.seen": BYTES > 0,
        "position_ids": WORDS,
        "norm.num_batches_tracked": np.array(3),
        "norm.scale": codes(4),
        "norm.bias": codes(4),
        "fc.weight": codes(4, 4),
        "positions": codes(4, 4),
        "logit_scale": scales(),
    }
    for name in state:
        refuse_codes(name, lazy(state), {"model_type": "clip"}, "m.pt")
    for settings in (
        None,
        config(),
        config("modelopt", quant_algo="FP8"),
        {"quantization_config": 1},
    ):
        refuse_other_schemes(lazy(state), settings, "m.pt")


ROTATED = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("names", "settings", "words"),
    [
        ([], config("gptq"), "GPTQ"),
        ([], config("awq"), "AWQ"),
        ([], config("new"), "quantized with new"),
        ([], config("bitsandbytes", load_in_4bit=True), "bitsandbytes 4-bit"),
        ([], config("modelopt", quant_algo="NVFP4"), "NVFP4"),
        ([], config("compressed-tensors", format="pack-quantized"), "packed int4"),
        ([], config("compressed-tensors", transform_config=ROTATED), "rotations"),
        (["qweight", "qzeros"], None, "GPTQ or AWQ"),
        (["W_q"], None, "HQQ"),
        (["weight.quant_state.bitsandbytes__nf4"], None, "bitsandbytes 4-bit"),
        (["weight_packed", "weight_global_scale"], None, "NVFP4"),
        (["weight_packed"], None, "packed int4"),
        (["base_layer.weight", "lora_A.default.weight"], None, "not merged.*merge_and_unload"),
        (["weight", "lora_A"], None, "not merged"),
        (["lora_A.weight", "lora_B.weight"], None, "a LoRA adapter.*adapter=folder"),
    ],
)
def test_other_schemes_are_named(names, settings, words):
    with pytest.raises(DataError, match=f"m.pt .*{words}"):
        refuse_other_schemes(lazy({f"fc.{name}": WORDS for name in names}), settings, "m.pt")


def test_time_grows_no_faster_than_the_number_of_tensors():
    parts = {"a": codes(8, 8), "a_scale": scales(2, 2), "b_g": scales(8, 1), "b_v": scales(8, 8)}
    tensors = {f"{i}{name}": InMemory(x) for i in range(5000) for name, x in parts.items()}
    start = time.process_time()
    assert len(derived_weights(tensors, None, "m.pt")) == 10_000
    assert time.process_time() - start < 5
