"""Whose layout a source is in, and what rules do to one that is in Flax's."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxdata import DataError, DataWarning, checkpoints
from jaxdata.checkpoints import Layout, flattened, interleaved, transpose

W = np.arange(16, dtype="f4").reshape(4, 4)
BIAS = np.arange(4, dtype="f4")
FLAX = {"fc.kernel": W, "fc.bias": BIAS}
TURN = {"fc": transpose("fc")}


def net():
    return nnx.Dict(fc=nnx.Linear(4, 4, rngs=nnx.Rngs(0)))


def kernel(source, **options):
    return checkpoints.restore(source, net(), **options)["fc"].kernel[...].tolist()


def test_rules_that_fit_are_applied_unless_the_folder_was_converted_for_a_model(tmp_path):
    checkpoints.convert(FLAX, tmp_path / "plain")
    checkpoints.write(FLAX, tmp_path / "written")
    for source in FLAX, tmp_path / "plain", tmp_path / "written":
        with pytest.warns(DataWarning, match="The rules are applied too"):
            assert kernel(source, rules=TURN) == W.T.tolist()
    checkpoints.convert(FLAX, tmp_path / "run", like=net(), step=0)
    assert kernel(tmp_path / "run", rules=TURN, rename={"a": "b"}) == W.tolist()


def test_rules_for_torch_are_left_out_where_only_the_plain_names_fit():
    assert kernel(FLAX, rules={"fc": "dense"}) == W.tolist()
    with pytest.warns(DataWarning, match="the rules are left out"):
        assert kernel(FLAX, rules={"cf": transpose("fc")}) == W.tolist()


def test_export_never_applies_its_rules_to_the_models_own_checkpoint(tmp_path):
    checkpoints.write(FLAX, source := tmp_path / "a.npz")
    checkpoints.export(net(), tmp_path / "a.pt", variables=source, rules=TURN)
    np.testing.assert_array_equal(checkpoints.read(tmp_path / "a.pt")["fc.weight"], W)


def test_rename_does_not_apply():
    with pytest.raises(DataError, match="rename applies only to torch's"):
        kernel({"a.kernel": W, "a.bias": BIAS}, rename={"a": "fc"})
    with pytest.warns(DataWarning, match="rename applies only to torch's"):
        kernel(FLAX, rename={"a": "fc"})


def test_expressions_work_in_the_sources_axes():
    source = {"a.kernel": W, "a.bias": BIAS}
    for rule in interleaved("a", 1), flattened("a", (2, 2)):
        with pytest.raises(DataError, match="in the checkpoint's own axes.* give axis"):
            kernel(source, rules={"fc": rule})
    order = [0, 2, 1, 3]
    fc = checkpoints.restore(source, net(), rules={"fc": flattened("a", (2, 2), 0)})["fc"]
    assert (fc.kernel[...].tolist(), fc.bias[...].tolist()) == (W[order].tolist(), [0, 1, 2, 3])
    fc = checkpoints.restore(source, net(), rules={"fc": interleaved("a", 1, axis=1)})["fc"]
    assert (fc.kernel[...].tolist(), fc.bias[...].tolist()) == (W[:, order].tolist(), order)


@pytest.mark.parametrize(
    ("state", "layout"),
    [
        ({"embedding": W, "a.weight": W, "b.in_proj_weight": W}, "torch"),
        ({"blur.kernel": BIAS, "w": W}, "torch"),
        ({"a.kernel": W, "b.kernel": W, "mix.weight": W, "norm.weight": BIAS}, "flax"),
    ],
)
def test_most_matrices_decide_and_convert_stores_that(tmp_path, state, layout):
    checkpoints.write(state, tmp_path / "a.npz")
    checkpoints.write(state, tmp_path / "written")
    checkpoints.convert(state, tmp_path / "mapping")
    checkpoints.convert(tmp_path / "a.npz", tmp_path / "file")
    assert {checkpoints.read(tmp_path / x).layout for x in ("written", "mapping", "file")} == {
        layout
    }


def test_the_layout_can_be_given(tmp_path):
    checkpoints.write(FLAX, tmp_path / "a.safetensors")
    assert kernel(checkpoints.read(tmp_path / "a.safetensors", layout="flax")) == W.tolist()
    with pytest.raises(DataError, match="layout must be one of"):
        checkpoints.read(tmp_path / "a.safetensors", layout="jax")


def test_a_models_own_names_do_not_make_a_mapping_flaxs():
    layouts = {"fc": {"w": Layout("w", axes=(1, 0))}}
    model = checkpoints.restore({"fc.w": W}, {"fc": {"w": W}}, layouts=layouts)
    np.testing.assert_array_equal(model["fc"]["w"], W.T)


def test_a_matrix_named_key_is_no_random_key():
    with pytest.raises(DataError, match="Unused by the model:\n  fc.key\n"):
        kernel(FLAX | {"fc.key": W + 1, "key": np.ones(2, np.uint32), "step": np.float32(1)})


@pytest.mark.parametrize("dtype", [np.int8, jnp.float8_e4m3fn])
def test_codes_are_refused_without_their_scale(dtype):
    source = {"kernel": W.astype(dtype), "kernel_scale": np.float32([2])}
    for like in {"kernel": W}, {"kernel": W.astype(jnp.float8_e4m3fn)}:
        with pytest.raises(DataError, match="quantized codes"):
            checkpoints.restore(source, like, ignore="*scale")
    np.testing.assert_array_equal(checkpoints.restore(source, source | {"kernel": W})["kernel"], W)
