"""Adapters, codes and folded weights, against the options and layers that they meet."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from jaxdata import DataError, checkpoints, weights
from jaxdata.checkpoints import interleaved, transpose

pytestmark = pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
W = np.arange(1, 17, dtype="f4").reshape(4, 4)
BASE = {"a.weight": W, "b.weight": W + 1}
FP8 = jnp.float8_e4m3fn


def adapter(folder, **config):
    tensors = {"lora_A.weight": W[:2], "lora_B.weight": W[:, :2]}
    tensors |= {"lora_magnitude_vector": W[0]} if config.get("use_dora") else {}
    named = {f"base_model.model.a.{name}": each for name, each in tensors.items()}
    checkpoints.write(named, folder / "adapter_model.safetensors")
    config |= {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["a"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def lora_net(rank=2):
    options = {"lora_rank": rank, "use_bias": False, "rngs": nnx.Rngs(0)}
    return nnx.Dict({name: nnx.LoRALinear(4, 4, **options) for name in "ab"})


def test_keep_leaves_an_adapters_factors_to_the_adapter(tmp_path):
    model = checkpoints.restore(BASE, lora_net(), adapter=adapter(tmp_path), keep="*lora*")
    np.testing.assert_array_equal(model["a"].lora.lora_a[...], W[:2].T)
    np.testing.assert_array_equal(model["a"].kernel[...], W.T)
    assert not model["b"].lora.lora_b[...].any()
    model = checkpoints.restore(BASE, lora_net(), adapter=tmp_path, keep=["a", "*lora*"])
    assert not model["a"].lora.lora_b[...].any()


def test_factors_do_not_follow_a_kernels_own_rule(tmp_path):
    options = {"adapter": adapter(tmp_path), "keep": "b.lora"}
    rules = {"a.kernel": interleaved("a.weight", 1)}
    with pytest.raises(DataError, match="a.kernel cannot be .* factors follow no expression"):
        checkpoints.restore(BASE, lora_net(), rules=rules, **options)
    checkpoints.restore(BASE, lora_net(), rules=rules, keep="*lora*")
    checkpoints.restore(BASE, lora_net(), rules={"a.kernel": transpose("a.weight")}, **options)
    rules["a.lora.lora_b"] = interleaved("a.lora_B.weight", 1)
    checkpoints.restore(BASE, lora_net(), rules=rules, **options)


def test_errors_say_why_factors_do_not_fit(tmp_path):
    with pytest.raises(DataError, match="Give adapter=folder"):
        checkpoints.restore(BASE, lora_net())
    with pytest.raises(DataError, match="give the layer lora_rank=2"):
        checkpoints.restore(BASE, lora_net(3), adapter=adapter(tmp_path / "a"), keep="*lora*")
    with pytest.raises(DataError, match="The adapter is DoRA"):
        checkpoints.restore(BASE, lora_net(), adapter=adapter(tmp_path / "b", use_dora=True))
    checkpoints.restore(BASE, lora_net(), adapter=tmp_path / "b", keep="*lora*")


def test_an_adapters_own_file_can_be_cast(tmp_path):
    checkpoints.convert(adapter(tmp_path / "a"), tmp_path / "b", dtype="float16")
    assert {x.dtype.name for x in checkpoints.read(tmp_path / "b").values()} == {"float16"}


def test_an_fp8_parameter_with_no_scale_gets_weights():
    state = {"weight": W.astype(FP8), "weight_scale": np.float32([2])}
    for options in {}, {"ignore": "*scale"}:
        model = checkpoints.restore(state, {"weight": state["weight"]}, **options)
        np.testing.assert_array_equal(model["weight"].astype("f4"), 2 * W)


def test_ignoring_all_its_parts_ignores_a_weight(tmp_path):
    state = {"a": W, "fc.weight_g": W[:, :1], "fc.weight_v": W + 1}
    model = checkpoints.restore(state, {"a": W}, ignore="fc.weight_[gv]")
    checkpoints.export(model, tmp_path / "a.pt", like=state, ignore="fc.weight_[gv]")
    assert list(checkpoints.read(tmp_path / "a.pt")) == list(state)
    with pytest.raises(DataError, match="Unused by the model:\n  fc.weight"):
        checkpoints.restore(state, {"a": W}, ignore="fc.weight_g")


def test_bytes_load_into_a_buffer_but_not_into_a_parameter():
    state = {"palette": W.astype(np.uint8)}
    model = checkpoints.restore(state, nnx.Dict(palette=nnx.Variable(0 * W)))
    np.testing.assert_array_equal(model["palette"][...], W)
    with pytest.raises(DataError, match="quantized codes"):
        checkpoints.restore(state, nnx.Dict(palette=nnx.Param(0 * W)))


def test_linens_weight_norm_takes_both_tensors():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.WeightNorm(linen.Dense(4))(x)

    state = {"fc.weight_g": W[:, :1], "fc.weight_v": W, "fc.bias": W[0]}
    rules = {
        "Dense_0.kernel": "fc.weight_v",
        "Dense_0.bias": "fc.bias",
        "WeightNorm_0.Dense_0/kernel/scale": "fc.weight_g",
    }
    variables = checkpoints.restore(state, (Net(), W), rules=rules)
    weight = W[:, :1] * W / np.linalg.norm(W, axis=1, keepdims=True)
    np.testing.assert_allclose(Net().apply(variables, W), W @ weight.T + W[0], rtol=1e-5)


def test_a_zoo_with_float4_is_refused(tmp_path):
    header = json.dumps({"w": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + b"\x12\x34"
    )
    with pytest.raises(DataError, match="'w' is float4_e2m1fn"):
        weights.fit(tmp_path)
