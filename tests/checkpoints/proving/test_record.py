"""Recording torch modules, and the file that a trace is saved in."""

import copy
import dataclasses
import errno
import gc
import io
import subprocess
import sys
import tempfile
import threading
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdata import DataError, DataWarning, checkpoints
from jaxdata._files.find import find_file
from jaxdata._tensors.given import from_torch
from jaxdata.checkpoints._tracing.record import record
from jaxdata.checkpoints._tracing.trace import is_trace, load_trace
from tests.helpers import DATA
from tests.optional import nn, torch
from tests.sizes import shrink

GOLDEN = DATA / "trace_v1.safetensors"


def module_of(forward, **parts):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module.eval()


def small_cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*layers).eval(), torch.randn(2, 1, 4, 4)


def paths(trace):
    return [call.path for call in trace.calls]


def assert_holds(lazy, tensor):
    np.testing.assert_array_equal(lazy.read(), from_torch(tensor), strict=True)


@pytest.fixture(params=["in memory", "spilled", "loaded"])
def traced(request, tmp_path, monkeypatch):
    """`record`, with the tensors in each place that they can be."""
    if request.param == "spilled":
        shrink(monkeypatch, trace_memory=0)
        shrink(monkeypatch, box_bytes=64)

    def saved_and_loaded(*args, **kwargs):
        record(*args, **kwargs).save(tmp_path / "a.safetensors")
        return load_trace(tmp_path / "a.safetensors")

    return saved_and_loaded if request.param == "loaded" else record


def test_each_layer_has_its_inputs_outputs_and_settings(traced):
    model, x = small_cnn()
    trace = traced(model, x)
    root, conv, norm, relu, dropout = trace.calls
    assert paths(trace) == ["", "0", "1", "2", "3"]
    assert (root.kind, conv.kind) == ("Sequential", "Conv2d")
    assert conv.settings.items() >= {"padding": (1, 1), "padding_mode": "zeros"}.items()
    assert norm.settings["eps"] == 1e-5
    assert relu.settings == {"training": False, "inplace": True}
    assert_holds(conv.inputs["0"], x)
    assert_holds(relu.inputs["0"], model[:2](x))
    assert_holds(root.outputs[""], model(x))
    assert norm.outputs[""] is relu.inputs["0"]
    assert relu.outputs[""] is dropout.outputs[""] is root.outputs[""]

    state = model.state_dict()
    assert list(trace.state_dict) == list(state)
    for name, tensor in state.items():
        assert_holds(trace.tensors[name], tensor)
    assert trace.nbytes == sum(each.nbytes for each in state.values()) + 7 * x.nbytes
    assert repr(trace) == "Trace(Sequential, 5 calls, 7 weights, 1,016 bytes)"


@pytest.mark.parametrize("inference", [False, True])
def test_writes_in_place_and_reused_memory_are_seen(inference):
    def forward(self, x):
        self.look(x)
        x += 1
        self.look(x)
        x.data += 1
        self.look(x)
        for number in range(3, 9):
            self.look(torch.full((2,), float(number)))

    with torch.inference_mode(inference):
        trace = record(module_of(forward, look=nn.Identity()), x := torch.zeros(2))
    assert [call.inputs["0"].read()[0] for call in trace.calls[1:]] == list(range(9))
    assert x.tolist() == trace.args[0].tolist() == [0, 0]


def test_shared_modules_and_tied_weights(traced):
    shared, tied, equal = (nn.Linear(2, 2, bias=False) for _ in range(3))
    tied.weight, equal.weight = shared.weight, copy.deepcopy(shared.weight)
    trace = traced(nn.Sequential(shared, shared, tied, equal), x := torch.ones(2))
    assert paths(trace) == ["", "0", "0", "2", "3"]
    assert_holds(trace.calls[2].outputs[""], shared(shared(x)))
    first, *others = (each.identity for each in trace.tensors.values())
    assert [each == first for each in others] == [True, True, False]


def test_nested_inputs_and_outputs(traced):
    @dataclasses.dataclass
    class Result:
        logits: object
        rest: object

    def forward(self, x, pair, *, module, options):
        assert pair[0] is x
        pair.clear()
        return Result(x + module, [object(), {"a": options[3][0], "sparse": x.to_sparse()}])

    x, options = np.arange(3.0)[::-1], {3: (jnp.ones((), "bfloat16"), None), "b": np.float32("inf")}
    pair = [x, "text"]
    trace = traced(module_of(forward), x, pair, module=torch.tensor([1, 1, 1]), options=options)
    assert len(pair) == 2
    assert list(trace.calls[0].inputs) == ["0", "1.0", "module", "options.3.0"]
    assert list(trace.calls[0].outputs) == ["logits", "rest.1.a"]
    assert trace.calls[0].outputs["logits"].read().tolist() == [3, 2, 1]
    assert repr(trace.args) == repr((x, pair))
    options = {3: (np.ones((), "bfloat16"), None), "b": float("inf")}
    assert repr(trace.kwargs) == repr({"module": np.array([1, 1, 1]), "options": options})


def test_other_objects_are_copied_and_left_out():
    class Cache:
        length = 0

    def forward(self, cache):
        cache.length += 1

    with pytest.warns(DataWarning, match=r"cannot hold the input 'cache' \(Cache\)"):
        trace = record(module_of(forward), cache=(cache := Cache()))
    assert (cache.length, trace.kwargs) == (0, {"cache": None})
    with pytest.raises(DataError, match="An input cannot be copied"):
        record(module_of(forward), threading.Lock())


def test_a_packed_sequence(traced):
    lstm, packed = nn.LSTM(2, 3), nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    trace = traced(lstm, packed)
    assert list(trace.calls[0].outputs) == ["0.data", "0.batch_sizes", "1.0", "1.1"]
    assert_holds(trace.calls[0].outputs["0.data"], lstm(packed)[0].data)
    assert trace.args[0][1].tolist() == [2, 1, 1]


@pytest.mark.parametrize("rows", [0, 2])
def test_bfloat16(traced, rows):
    layer, x = nn.Linear(2, 3).bfloat16(), torch.randn(rows, 2).bfloat16()
    trace = traced(layer, from_torch(x))
    assert_holds(trace.tensors["weight"], layer.weight)
    assert_holds(trace.calls[0].outputs[""], layer(x))


def test_the_fused_transformer_hides_no_layers():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 4)
    mask = torch.tensor([[False, False, True], [False] * 3])
    calls = {call.path: call for call in record(model, x, src_key_padding_mask=mask).calls}
    assert calls["layers.0.linear1"].outputs[""].shape == (2, 3, 8)
    assert calls["layers.0.self_attn"].settings["num_heads"] == 2
    expected = from_torch(model(x, src_key_padding_mask=mask))
    np.testing.assert_allclose(calls[""].outputs[""].read(), expected, atol=1e-5)
    assert torch.backends.mha.get_fastpath_enabled()


def test_data_parallel():
    model, x = small_cnn()
    trace = record(nn.DataParallel(model), x)
    assert paths(trace) == ["", "0", "1", "2", "3"]
    assert list(trace.tensors) == list(model.state_dict())
    trace = record(nn.Sequential(nn.DataParallel(model[0])), x)
    assert (paths(trace)[-1], next(iter(trace.tensors))) == ("0.module", "0.module.weight")


@pytest.mark.slow
def test_compiled_modules_run_eagerly():
    def backend(*_):
        pytest.fail("It was compiled.")

    model, x = small_cnn()
    expected = record(model, x)
    model[0] = inner = torch.compile(model[0], backend=backend)
    model.compile(backend=backend)
    trace = record(torch.compile(nn.DataParallel(model), backend=backend), x)
    assert (paths(trace), list(trace.tensors)) == (paths(expected), list(expected.tensors))
    assert model[0] is inner


def test_a_scripted_module_is_one_call():
    with warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(2, 2))))
    trace = record(model, x := torch.ones(2))
    assert (paths(trace), list(trace.tensors)) == (["", "0"], ["0.0.weight", "0.0.bias"])
    assert_holds(trace.calls[1].outputs[""], model(x))


@pytest.mark.slow
def test_a_transformers_model():
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    inputs = {"input_ids": torch.tensor([[1, 2, 3]]), "output_hidden_states": True}
    calls = {call.path: call for call in record(model.eval(), **inputs).calls}
    assert list(calls[""].outputs) == ["logits", "hidden_states.0", "hidden_states.1"]
    assert calls["model.norm"].settings["variance_epsilon"] == 1e-6
    after = model(**inputs)
    assert_holds(calls[""].outputs["logits"], after.logits)
    assert len(after.hidden_states) == 2  # transformers collects these with hooks of its own.


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_the_module_is_left_as_it_was(fails, memory, monkeypatch):
    def forward(self, x):
        self.cnn(x), self.table(torch.tensor([0]))
        self.scale.data, self.count, self.cached = self.scale * 2, self.count + 1, x
        self.seen.append(self.total.add_(1))
        self.steps += 1
        self.eval()
        assert not fails

    shrink(monkeypatch, trace_memory=memory)
    cnn, x = small_cnn()
    parts = {"table": nn.Embedding(2, 2, max_norm=0.01), "scale": nn.Parameter(torch.ones(1))}
    parts |= {"steps": nn.Buffer(torch.zeros(()), persistent=False), "total": torch.zeros(())}
    model = module_of(forward, cnn=cnn, count=0, seen=[], **parts).train()
    hook = cnn.register_forward_hook(lambda *_: None)
    pending = cnn(x).sum()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    with pytest.raises(AssertionError) if fails else pytest.warns(DataWarning):
        assert_holds(record(model, x).tensors["table.weight"], state["table.weight"])

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert (model.count, model.seen, model.steps, model.total) == (0, [], 0, 0)
    assert not hasattr(model, "cached")
    assert all(each.training for each in model.modules())
    hooks = [key for m in model.modules() for key in (*m._forward_hooks, *m._forward_pre_hooks)]
    assert hooks == [hook.id]
    assert all(each.grad is None for each in model.parameters())
    pending.backward()


def test_nothing_changes_a_trace_later(traced):
    trace = traced(layer := nn.Linear(2, 2), x := torch.ones(2))
    weight = layer.weight.detach().clone()
    layer.weight.data.zero_(), x.zero_()
    trace.state_dict["weight"][:] = trace.calls[0].inputs["0"].read()[:] = 0
    assert_holds(trace.tensors["weight"], weight)
    assert trace.args[0].tolist() == trace.calls[0].inputs["0"].read().tolist() == [1, 1]


def test_only_layers_that_act_differently_in_training_warn():
    x = torch.randn(3, 2)
    for layer in (nn.Dropout(), nn.BatchNorm1d(2), nn.GRU(2, 2, 2, dropout=0.1)):
        with pytest.warns(DataWarning, match=r"^0 \(\w+\) is in training mode.*\.eval\(\)") as seen:
            record(nn.Sequential(layer), x)
        assert [each.filename for each in seen] == [__file__]
    record(nn.Sequential(nn.Linear(2, 2), nn.Dropout(0)), x)


def test_what_cannot_be_recorded():
    for module, message in [
        (nn.Linear(1, 1).state_dict(), "needs a torch.nn.Module, not OrderedDict"),
        (nn.LazyLinear(1), "'weight' has no values yet"),
        (nn.Linear(1, 1, device="meta"), "'weight' is a meta"),
        (type("Odd", (nn.Module,), {"__call__": lambda _, x: x})(), "Odd overrides __call__"),
    ]:
        with pytest.raises(DataError, match=message):
            record(module, torch.ones(1))


def test_the_temporary_file_holds_the_excess_and_goes_with_the_trace(monkeypatch):
    model, x = small_cnn()
    with tempfile.TemporaryFile(buffering=0) as file:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: file)
        shrink(monkeypatch, trace_memory=300)
        gc.disable()
        try:
            trace = record(model, x)
            assert trace.nbytes - 300 <= file.seek(0, io.SEEK_END) < trace.nbytes
            del trace
            assert file.closed
        finally:
            gc.enable()


def test_a_full_disk(monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    model, x = small_cnn()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Full())
    shrink(monkeypatch, trace_memory=300)
    with pytest.raises(DataError, match="No space left on device. Make room there, set TMPDIR"):
        record(model, x)
    assert not any(each._forward_pre_hooks for each in model.modules())


def test_the_first_version_still_opens():
    trace = load_trace(GOLDEN)
    root, first, relu, second = trace.calls
    assert paths(trace) == ["", "first", "relu", "second"]
    assert list(trace.tensors) == ["first.weight", "second.weight"]
    assert trace.tensors["first.weight"] is trace.tensors["second.weight"]
    assert trace.state_dict["second.weight"].tolist() == [[1, 2], [-3, -4]]
    assert repr(trace.args) == "(array([[1., 1.]], dtype=float32),)"
    assert repr(trace.kwargs) == "{'extra': {'pair': (array([7]), None), 1: [0.5, 'a']}}"
    assert (root.kind, root.settings) == ("Tiny", {"training": False, "window": (2, 3)})
    assert list(root.inputs) == ["0", "extra.pair.0"]
    assert first.outputs[""] is relu.inputs["0"]
    assert relu.inputs["0"].read().tolist() == [[3, -7]]
    assert second.outputs[""] is root.outputs["logits"]
    assert root.outputs["logits"].read().tolist() == [[3, -9]]
    assert trace.path == str(GOLDEN)


def test_saving_replaces_a_file_even_its_own(tmp_path):
    (path := tmp_path / "a").write_text("old")
    load_trace(GOLDEN).save(path)
    load_trace(path).save(path)
    assert path.read_bytes() == GOLDEN.read_bytes()
    load_trace(path).save(url := f"memory://{tmp_path.name}/a")
    assert load_trace(url).state_dict["first.weight"].tolist() == [[1, 2], [-3, -4]]


def test_other_files_are_refused(tmp_path):
    checkpoints.write({"w": np.ones(2)}, path := tmp_path / "a.safetensors")
    assert is_trace(find_file(str(GOLDEN)))
    assert not is_trace(find_file(str(path)))
    golden = GOLDEN.read_bytes()
    for content, message in [
        (path.read_bytes(), "holds tensors, but is not a trace"),
        (golden[:-1], "is cut, damaged or not a trace"),
        (golden.replace(b'"version": "1"', b'"version": "2"'), "version '2'.*Upgrade"),
        (golden.replace(b'"weights.first', b'"weights.other', 1), "lacks the tensor"),
    ]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=f"a.safetensors .*{message}"):
            load_trace(path)
    with pytest.raises(DataError, match="does not exist"):
        load_trace(tmp_path / "missing")


@pytest.mark.slow
def test_loading_imports_no_torch():
    program = (
        f"import sys, {record.__module__}, {load_trace.__module__} as trace\n"
        "dict(trace.load_trace(sys.argv[1]).state_dict)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, GOLDEN], check=True)
