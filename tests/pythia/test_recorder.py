import contextlib
import json
import shutil
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdata import DataError, DataWarning, models, pythia
from jaxdata._tensors import safetensors as writer
from tests.helpers import CPU_ONLY, DATA, ROOT, assert_good_source
from tests.hosts.launch import run as run_hosts
from tests.pythia.models import (
    LinenMlp,
    Mlp,
    X,
    Y,
    assert_step,
    by_hand,
    loss,
    parameters,
    train_step,
)

PROGRAM = [sys.executable, "-m", "tests.pythia.program"]


def record(folder, steps, value, **options):
    with pythia.Recorder(folder, **options) as recorder:
        for step in steps:
            tree = {"w": np.full(2, value, np.float32)}
            recorder.record(step, tree, tree)


def history(folder):
    run = pythia.run(folder)
    return dict(zip(run.steps, run.across("w")[:, 0].tolist(), strict=True))


def test_a_loop_is_recorded_and_is_not_changed(tmp_path):
    model, twin, seen, own = Mlp(), Mlp(), {}, {}
    recorder = pythia.Recorder(tmp_path / "a", every="doubling", batch=(X, Y), loss=loss)
    other = pythia.Recorder(tmp_path / "b", "*.kernel", steps=[1, 2], num_gradient_steps=2)
    with recorder, other:
        for step in range(6):
            seen[step] = parameters(model)
            assert recorder.record(step, model) == (step in (0, 1, 2, 4))
            other.record(np.int32(step), model, gradients := train_step(model))
            own[step] = np.array(gradients["fc1"]["kernel"][...])
            train_step(twin)
    np.testing.assert_equal(parameters(model), parameters(twin))
    run = pythia.run(tmp_path / "a")
    assert run.steps == [0, 1, 2, 4]
    for step in run.steps:
        activations, gradients = by_hand(seen[step])
        assert_step(run, step, seen[step])
        assert_step(run.of("activations"), step, activations)
        assert_step(run.of("gradients"), step, gradients, step)
    assert_good_source(run.of(layers="fc1.kernel"))
    assert pythia.analyze("cka", run, layers="*.kernel").values[:, -1] == pytest.approx(1)
    run = pythia.run(tmp_path / "b", kind="gradients")
    assert [run.gradient_steps(step) for step in run.steps] == [[1, 2], [2, 3]]
    np.testing.assert_array_equal(run.across("fc1.kernel"), [own[s] for s in (1, 2, 2, 3)])
    cosine = np.vdot(own[1], own[2]) / np.linalg.norm(own[1]) / np.linalg.norm(own[2])
    assert pythia.analyze("gradient_similarity", run).values[0, 0] == pytest.approx(cosine, 1e-5)
    with pytest.raises(DataError, match="has no activations. A Recorder needs a batch"):
        pythia.analyze("cka", tmp_path / "b")


def test_linen_in_each_form(tmp_path):
    module = LinenMlp()
    variables = module.init(jax.random.key(0), X)
    weights = {
        f"{m}.{n}": variables["params"][m][n] for m in ("fc1", "fc2") for n in ("bias", "kernel")
    }
    state = TrainState.create(apply_fn=module.apply, params=variables["params"], tx=optax.adam(1))
    forms = [(module, variables), (module, variables["params"]), module.bind(variables), state]
    with pythia.Recorder(tmp_path, batch=(X, Y), loss=loss) as recorder:
        for step, form in enumerate(forms):
            recorder.record(step, form)
    activations, gradients = by_hand(jax.device_get(weights))
    del activations["dropout"]
    run = pythia.run(tmp_path)
    for step in range(4):
        assert_step(run, step, weights)
        assert_step(run.of("activations"), step, activations)
        assert_step(run.of("gradients"), step, gradients, step)


class Block(nnx.Linear):
    def __call__(self, x):
        return nnx.relu(super().__call__(x)), None


class Scanned(nnx.Module):
    def __init__(self):
        make = nnx.vmap(lambda key: Block(4, 4, rngs=nnx.Rngs(key)))
        self.blocks = make(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        layer = nnx.remat(lambda x, block: block(x))
        return nnx.scan(layer, in_axes=(nnx.Carry, 0))(x, self.blocks)[0]


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return linen.relu(linen.Dense(4, use_bias=False)(x)), None


class LinenScanned(linen.Module):
    @linen.compact
    def __call__(self, x):
        lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        return linen.scan(linen.remat(LinenBlock), **lifted)(name="blocks")(x, None)[0]


@pytest.mark.parametrize("is_linen", [False, pytest.param(True, marks=pytest.mark.long)])
def test_scanned_layers_each_have_their_activations(tmp_path, is_linen):
    model = (LinenScanned(), LinenScanned().init(jax.random.key(0), X)) if is_linen else Scanned()
    with pythia.Recorder(tmp_path, "blocks", batch=X) as recorder:
        recorder.record(0, model)
    run, x, expected = pythia.run(tmp_path, layers="*.kernel"), X, {}
    for number, kernel in enumerate(run.get(0, run.layers[0])):
        x = expected[f"blocks#{number}"] = (x @ kernel).clip(0)
    assert_step(run.of("activations"), 0, expected)


@pytest.mark.long
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_any_mesh_records_the_same(tmp_path, axis_type):
    config = models.DecoderConfig(vocab_size=32, width=16, num_heads=2, num_layers=1)
    model = models.Decoder(config, rngs=nnx.Rngs(0))
    ids = np.arange(32, dtype=np.int32).reshape(4, 8)
    options = {"loss": lambda model, ids: (model(ids) ** 2).mean(), "positions": "last"}
    with pythia.Recorder(tmp_path / "one", batch=ids, **options) as recorder:
        recorder.record(0, model)
    mesh = jax.make_mesh((4, 2), ("data", "model"), (axis_type,) * 2)

    def sharded(x):
        return jax.device_put(x, NamedSharding(mesh, P(*mesh.axis_names[: x.ndim])))

    nnx.update(model, jax.tree.map(sharded, nnx.state(model)))
    for name, context in {"bare": contextlib.nullcontext, "set": jax.set_mesh}.items():
        with context(mesh), pythia.Recorder(tmp_path / name, batch=sharded(ids), **options) as each:
            each.record(0, model)
        for kind in "weights", "activations", "gradients":
            alone = pythia.run(tmp_path / "one", kind=kind)
            expected = {str(each["layer_name"]): each["data"] for each in alone}
            step = 0 if kind == "gradients" else None
            assert_step(pythia.run(tmp_path / name, kind=kind), 0, expected, step)
    assert pythia.run(tmp_path / "one", kind="activations").shapes["layers.0"] == (4, 16)


@pytest.mark.long
def test_heads_are_features_and_a_module_is_stored_beside_its_parts(tmp_path):
    attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))
    model, x = nnx.Sequential(attention), X.reshape(10, 4, 4)
    layers = ["layers.0", "*.query"]
    with pythia.Recorder(tmp_path / "run", layers, batch=x, positions="last") as recorder:
        recorder.record(0, model)
    run = pythia.run(tmp_path / "run")
    assert [name for name in pythia.analyze("stable_rank", run).names if "bias" in name] == []
    run.of("activations").convert(tmp_path / "orbax")
    query = x[:, -1] @ np.reshape(attention.query.kernel[...], (4, 4))
    expected = {"layers.0.query": query, "layers.0": model(x)[:, -1]}
    converted = pythia.run(tmp_path / "orbax")
    assert_step(converted, 0, {name: expected[name] for name in converted.layers})
    assert len(converted.layers) == 2


def test_positions(tmp_path):
    model = Mlp()
    hidden = by_hand(parameters(model))[0]["fc1"].reshape(5, 4, 2, 8)
    pooled = {"all": hidden, "last": hidden[:, -1, -1], "mean": hidden.mean((1, 2))}
    for positions, expected in pooled.items():
        options = {"batch": {"x": X.reshape(5, 4, 2, 4)}, "positions": positions}
        with pythia.Recorder(tmp_path / positions, "fc1", **options) as recorder:
            recorder.record(0, model)
        assert_step(pythia.run(tmp_path / positions, kind="activations"), 0, {"fc1": expected})
        with pythia.Recorder(folder := tmp_path / f"own {positions}", positions=positions) as own:
            own.record(0, model, activations={"a": hidden, "b": jax.numpy.asarray(hidden)})
        assert_step(pythia.run(folder, kind="activations"), 0, {"a": expected, "b": expected})


class Jitted(nnx.Linear):
    @nnx.jit
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_jitted_module_and_a_model_of_one_layer_have_activations(tmp_path):
    layer = Jitted(4, 2, rngs=nnx.Rngs(0))
    for name, model in {"layers.0": nnx.Sequential(layer), "output": layer}.items():
        with pythia.Recorder(tmp_path / name, batch=X) as recorder:
            recorder.record(0, model)
        assert_step(pythia.run(tmp_path / name, kind="activations"), 0, {name: layer(X)})
    with pytest.raises(DataError, match="Make loss call the model"):
        pythia.Recorder(tmp_path / "none", batch=X, loss=lambda m, x: x.sum()).record(0, layer)


def test_only_steps_that_were_recorded_get_later_gradients(tmp_path):
    def gradient_steps(name):
        run = pythia.run(tmp_path / name, kind="gradients")
        return {step: run.gradient_steps(step) for step in run.steps}

    record(tmp_path / "a", [100, 200, 201], 1, num_gradient_steps=2)
    record(tmp_path / "a", [203], 1, num_gradient_steps=2)
    assert gradient_steps("a") == {100: [100], 200: [200, 201], 201: [201], 203: [203]}
    record(tmp_path / "b", range(1, 8), 1, every=5, num_gradient_steps=2)
    assert gradient_steps("b") == {5: [5, 6]}


def test_a_new_run_that_counts_from_1_in_a_used_folder_is_warned_of(tmp_path):
    record(tmp_path, range(5), 1, every=2)
    with pytest.warns(DataWarning, match="keeps that run's step 0.*remove start_1"):
        record(tmp_path, range(1, 3), 2, every=2)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_resume_supersedes_the_steps_that_it_repeats(tmp_path, in_bucket):
    folder = f"memory://{tmp_path.name}" if in_bucket else tmp_path
    options = {"every": 2, "num_gradient_steps": 2}
    record(folder, range(9), 1, **options)
    record(folder, range(3, 5), 2, **options)  # It ends before it is back at step 8.
    assert history(folder) == {0: 1, 2: 1, 4: 2}
    gradients = pythia.run(folder, kind="gradients")
    assert gradients.across("w")[:, 0].tolist() == [1, 1, 1, 2, 2]
    with pytest.raises(DataError, match=r"recorded with layers=\['\*'\].*or a new folder"):
        record(folder, [5], 3, layers="w")
    with pytest.warns(DataWarning, match="supersedes all recordings.*remove start_2"):
        record(folder, [0], 3)
    assert history(folder) == {0: 3}
    if not in_bucket:
        shutil.rmtree(tmp_path / "start_2")
        assert history(folder) == {0: 1, 2: 1, 4: 2}


def test_a_resume_needs_the_same_batch(tmp_path):
    for step, batch in enumerate([X, jax.numpy.asarray(X)]):
        with pythia.Recorder(tmp_path, batch=batch) as recorder:
            recorder.record(step, Mlp())
    with pytest.raises(DataError, match="recorded with another batch"):
        pythia.Recorder(tmp_path, batch=X[::-1]).record(2, Mlp())


def test_writing_is_in_the_background_and_its_errors_come_back(tmp_path, monkeypatch):
    may_write, write = threading.Event(), writer.write

    def slowly(*arguments):
        assert may_write.wait(60)
        write(*arguments)

    monkeypatch.setattr(writer, "write", slowly)
    recorder, values = pythia.Recorder(tmp_path, every=2), np.ones(2, np.float32)
    recorder.record(0, {"w": values})
    values[:] = 7
    assert not recorder.record(1, "A step that is not due never looks at the model.")
    with pytest.raises(DataError, match="no finished recording yet"):
        pythia.run(tmp_path)
    may_write.set()
    recorder.wait()
    assert history(tmp_path) == {0: 1}

    def fail(tensors, stream, notes):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "write", fail)
    recorder.record(2, {"w": values})
    with pytest.raises(DataError, match="step_2.weights.safetensors cannot be written: No space"):
        recorder.record(4, {"w": values})
    names = {path.name for path in (tmp_path / "start_0").iterdir()}
    assert names == {"recording.json", "step_0.weights.safetensors"}


def test_mistakes(tmp_path):
    def recording(model, *steps, **options):
        recorder = pythia.Recorder(tmp_path / str(len(list(tmp_path.iterdir()))), **options)
        with recorder:
            return [recorder.record(step, model) for step in steps]

    gone = jax.numpy.ones(2)
    gone.delete()
    cases = {
        "Step 1 comes after step 1": lambda: recording(Mlp(), 1, 1),
        "step must be a whole number": lambda: recording(Mlp(), 0.5),
        "called under jit": lambda: jax.jit(lambda step: recording(Mlp(), step))(0),
        "w has no values": lambda: jax.jit(lambda w: recording({"w": w}, 0))(X),
        "w was donated": lambda: recording({"w": gone}, 0),
        "no layer that matches 'fc3'. It has: fc1": lambda: recording(Mlp(), 0, layers="fc3"),
        "need a Flax model to call": lambda: recording({"w": X}, 0, batch=X),
        "holds no weights": lambda: recording(LinenMlp(), 0),
        "needs a batch": lambda: recording(Mlp(), loss=loss),
        "holds a str": lambda: recording(Mlp(), batch="text"),
        "every, unless": lambda: recording(Mlp(), every="log"),
        r"one number, not \(40, 2\)": lambda: recording(Mlp(), 0, batch=X, loss=lambda m, x: m(x)),
    }
    for message, case in cases.items():
        with pytest.raises(DataError, match=message):
            case()


def test_version_1_opens_and_is_what_is_written(tmp_path):
    golden = DATA / "recording_v1"
    assert history(golden) == {0: 1, 2: 2}
    record(tmp_path, range(3), 1, every=2)
    with pytest.warns(DataWarning, match="taken to resume"):
        record(tmp_path, [2], 2, every=2)
    for path in golden.rglob("*.*"):
        assert (tmp_path / path.relative_to(golden)).read_bytes() == path.read_bytes()
    stock = safetensors.numpy.load_file(golden / "start_1/step_2.gradients_2.safetensors")
    assert stock["w"].tolist() == [2, 2]
    (about := tmp_path / "start_1/recording.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(DataError, match="format version 2"):
        pythia.run(tmp_path)
    for damage in "{", '{"version": 1}':
        about.write_text(damage)
        with pytest.raises(DataError, match="recording.json is cut, damaged"):
            pythia.run(tmp_path)


def assert_the_programs_run(folder, steps):
    run = pythia.run(folder)
    assert run.steps == steps
    for step in steps:
        weights = parameters(Mlp(step))
        activations, gradients = by_hand(weights)
        assert_step(run, step, weights)
        assert_step(run.of("activations"), step, activations)
        assert_step(run.of("gradients"), step, gradients, step)


@pytest.mark.long
def test_two_hosts(tmp_path):
    run_hosts(2, [*PROGRAM, tmp_path, 0, 3])
    assert [path.name for path in tmp_path.iterdir()] == ["start_0"]
    assert_the_programs_run(tmp_path, [0, 1, 2])


@pytest.mark.long
def test_a_kill_in_the_middle_of_a_file_and_a_resume(tmp_path):
    options = {"env": CPU_ONLY | {"JAX_NUM_CPU_DEVICES": "4"}, "cwd": ROOT}
    killed = subprocess.run([*PROGRAM, tmp_path, "0", "9", "--die-in-file", "10"], **options)
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("start_0/.step_3.weights*.partial"))
    assert_the_programs_run(tmp_path, [0, 1, 2])
    subprocess.run([*PROGRAM, tmp_path, "2", "5"], check=True, **options)
    assert_the_programs_run(tmp_path, [0, 1, 2, 3, 4])


def test_a_torch_loop(tmp_path):
    torch = pytest.importorskip("torch")
    conv = torch.nn.Conv2d(2, 5, 3)
    (maps := conv(torch.randn(4, 2, 5, 5))).square().mean().backward()
    gradients = {name: each.grad for name, each in sorted(conv.named_parameters())}
    with pythia.Recorder(tmp_path / "a") as recorder:
        for step, model in enumerate([conv, conv.state_dict()]):
            recorder.record(step, model, gradients, activations={"conv": maps})
    run = pythia.run(tmp_path / "a")
    for step in run.steps:
        assert_step(run, step, {name: x.numpy() for name, x in sorted(conv.state_dict().items())})
        assert_step(run.of("gradients"), step, {n: x.numpy() for n, x in gradients.items()}, step)
        assert_step(
            run.of("activations"), step, {"conv": maps.detach().permute(0, 2, 3, 1).numpy()}
        )
    with pytest.raises(DataError, match="need a Flax model to call.*In a torch loop"):
        pythia.Recorder(tmp_path / "b", batch=X).record(0, conv)
    with pytest.raises(DataError, match="must be a Flax model"):
        pythia.run(tmp_path / "a", model=conv, batch=X)
