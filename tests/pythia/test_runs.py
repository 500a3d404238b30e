"""`run` on what real training code saves."""

import json
import pickle

import fsspec
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from jaxdata import DataError, DataWarning, checkpoints, pythia
from tests.helpers import assert_good_source
from tests.pythia.models import LinenMlp, Mlp, X, Y, assert_step, by_hand, loss, parameters
from tests.pythia.runs import DENSE, tensors, write_run
from tests.servers import serving

STEPS = [0, 2, 10]


def in_torch(weights):
    return {name.replace("kernel", "weight"): value.T for name, value in weights.items()}


WEIGHTS = {
    step: {
        name: np.random.default_rng(step).standard_normal(shape, np.float32)
        for name, shape in [
            ("fc1.bias", 8),
            ("fc1.kernel", (4, 8)),
            ("fc2.bias", 2),
            ("fc2.kernel", (8, 2)),
        ]
    }
    for step in STEPS
}


def write(folder, pattern="step_{}.safetensors"):
    for step, weights in WEIGHTS.items():
        checkpoints.write(in_torch(weights), f"{folder}/{pattern.format(step)}")
    return folder


def assert_is_the_run(source):
    assert source.steps == STEPS
    for step, weights in WEIGHTS.items():
        assert_step(source, step, in_torch(weights))


@pytest.mark.parametrize(
    "pattern",
    [
        "ckpt_{}.pt",
        "resnet50-{:05}.pth",
        "epoch=1-step={}.ckpt",
        "checkpoint-{}/model.safetensors",
        "iter_{:07}/model.pt",
        "{}",
    ],
)
def test_steps_come_from_names(tmp_path, pattern):
    folder = write(tmp_path / "lr0.1_seed3", pattern)
    for where in folder, f"{folder}/*", sorted(folder.glob("[!.]*")):
        assert_is_the_run(pythia.run(where))
    assert pythia.analyze("norm", folder).title == "Weights, lr0.1_seed3"


def test_choosing_layers_and_steps(tmp_path):
    run = pythia.run(write(tmp_path), layers=["fc1", "*.weight"], steps=iter([10, 0]))
    assert (run.steps, run.layers) == ([0, 10], ["fc1.bias", "fc1.weight", "fc2.weight"])
    assert_good_source(run.of(layers="fc2"))
    table = pythia.analyze("distance", run, layers="fc2", reference=2)
    moved = [np.linalg.norm(WEIGHTS[s]["fc2.kernel"] - WEIGHTS[2]["fc2.kernel"]) for s in (0, 10)]
    np.testing.assert_allclose(table.values, [moved], rtol=1e-6)
    copy = pickle.dumps(run)
    checkpoints.write(in_torch(WEIGHTS[2]), run.path(10), overwrite=True)
    with pytest.raises(DataError, match="step_10.safetensors has changed"):
        pickle.loads(copy).get(10, "fc1.bias")


def test_what_is_no_single_run(tmp_path):
    folder = write(tmp_path / "runs/a")
    checkpoints.write(in_torch(WEIGHTS[0]), folder / "best.pt")
    with pytest.warns(DataWarning, match="no step in its name: .*best.pt"):
        assert_is_the_run(pythia.run(folder))
    assert pythia.run({7: folder / "best.pt"}).steps == [7]
    (folder / "best.pt").unlink()
    (folder / "latest.safetensors").symlink_to("step_10.safetensors")
    run = pythia.run(folder)
    write(tmp_path / "runs/b")
    cases = {
        "are both at step 0": lambda: pythia.run(tmp_path / "runs"),
        "does not exist": lambda: pythia.run(tmp_path / "missing"),
        "no weights at step 3. Choose among: 0, 2, 10": lambda: pythia.run(folder, steps=3),
        "no layer that matches 'fc3'": lambda: pythia.analyze("norm", run, layers="fc3"),
        "give run a Flax model and a batch": lambda: pythia.analyze("cka", run),
        "batch is for running a model": lambda: pythia.run(folder, batch=X),
        "split is for pico-train runs": lambda: pythia.run(folder, split="val"),
        "no argument 'step'": lambda: pythia.run(folder, step=2),
        "open already, so key": lambda: pythia.analyze("norm", run, key="ema"),
        "where key means nothing": lambda: pythia.analyze("norm", "70m", key="ema"),
    }
    for message, case in cases.items():
        with pytest.raises(DataError, match=message):
            case()


def test_buckets_give_only_the_chosen_bytes(tmp_path):
    for step, weights in WEIGHTS.items():
        large = in_torch(weights) | {"table": np.ones((1000, 1000), np.float32)}
        checkpoints.write(large, tmp_path / f"run/step_{step}.safetensors")
    with serving(tmp_path) as server:
        assert_is_the_run(pythia.run(f"{server.url}/run", layers="fc?"))
        assert server.sent < 1_000_000
    fsspec.filesystem("memory").put(str(tmp_path / "run"), "/dynamics", recursive=True)
    assert_is_the_run(pythia.run("memory://dynamics/step_*", layers="fc?"))


@pytest.mark.parametrize("form", ["one tree", "items"])
def test_an_orbax_manager(tmp_path, form):
    model = Mlp()
    optimizer = nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)
    options = ocp.CheckpointManagerOptions(step_prefix="step" if form == "items" else None)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in STEPS:
            trees = {"model": nnx.state(Mlp(step)), "optimizer": nnx.state(optimizer)}
            items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
            whole = ocp.args.StandardSave(trees | {"step": step})
            manager.save(step, args=ocp.args.Composite(**items) if form == "items" else whole)
    (tmp_path / "20.orbax-checkpoint-tmp/default").mkdir(parents=True)
    run = pythia.run(tmp_path)
    assert run.steps == STEPS
    assert_step(run, 2, {f"model.{name}": each for name, each in parameters(Mlp(2)).items()})
    assert "opt_state.0.mu.fc1.kernel" in pythia.run(tmp_path, key="optimizer").layers
    run = pythia.run(tmp_path, key="model", model=Mlp, batch=X, kind="activations")
    assert_step(run, 2, by_hand(parameters(Mlp(2)))[0])


def test_the_output_of_our_own_commands(tmp_path, command):
    source = write(tmp_path / "torch", "{}.pt")
    for step in STEPS:
        assert command("convert", source / f"{step}.pt", tmp_path / f"orbax/{step}")[0] == 0
    assert command("pythia", "convert", "weights", source, tmp_path / "again")[0] == 0
    for folder in "orbax", "again":
        assert_is_the_run(pythia.run(tmp_path / folder))
    root = write_run(tmp_path / "published", "mine", [0, 3], gradients=False)
    pythia.metrics("weights", "mine", root=root).convert(tmp_path / "converted")
    for folder in root / "models/mine", tmp_path / "converted":
        assert_step(pythia.run(folder, layers=DENSE), 3, {DENSE: tensors("weights", 3)[DENSE]})


def test_pico_trains_folders(tmp_path):
    write(tmp_path / "checkpoints", "step_{}/model.safetensors")
    for step, weights in WEIGHTS.items():
        activations, gradients = by_hand(weights)
        files = {
            "train_weights": {"fc1": weights["fc1.kernel"].T},
            "train_gradients": {"fc1": gradients["fc1.kernel"].T},
            "train_activations": {"fc1": activations["fc1"]},
            "val_activations": {"fc1": -activations["fc1"]},
        }
        for name, saved in files.items():
            checkpoints.write(
                saved, tmp_path / f"checkpoints/step_{step}/learning_dynamics/{name}.pt"
            )
    (tmp_path / "checkpoints/latest").symlink_to("step_10")
    for folder in tmp_path, tmp_path / "checkpoints":
        run = pythia.run(folder)
        assert run.steps == STEPS
        assert_step(run.of("gradients"), 10, files["train_gradients"], 10)
        assert_step(run.of("activations"), 10, files["train_activations"])
        assert_step(
            pythia.run(folder, kind="activations", split="val"), 10, files["val_activations"]
        )
        assert_step(pythia.run(folder, model=Mlp), 10, WEIGHTS[10])
    with pytest.raises(DataError, match="no split 'test'. Choose among: train, val"):
        pythia.run(tmp_path, split="test")


@pytest.mark.parametrize(
    "model", [pytest.param(Mlp, marks=pytest.mark.long), (LinenMlp(), X)], ids=["nnx", "linen"]
)
def test_a_model_computes_activations_and_gradients(tmp_path, model, monkeypatch):
    monkeypatch.setattr(pythia._runs.computed, "_KEPT_BYTES", 0)
    halves, restored, restore = [(X[:20], Y[:20]), (X[20:], Y[20:])], [], checkpoints.restore
    monkeypatch.setattr(
        checkpoints, "restore", lambda found, like: restored.append(found) or restore(found, like)
    )
    options = {"batch": (X, Y), "loss": loss, "gradient_batches": halves, "layers": "fc?"}
    run = pythia.run(write(tmp_path), model=model, **options)
    table = pythia.analyze("debiased_cka", run)
    assert len(restored) == 1 + len(STEPS)  # Once for each step, and not for each layer.
    outputs = [by_hand(WEIGHTS[step])[0]["fc2"] for step in STEPS]
    expected = [pythia.cka(each, outputs[-1], debiased=True) for each in outputs]
    np.testing.assert_allclose(table.values[table.names.index("fc2")], expected, atol=1e-5)
    for step, weights in WEIGHTS.items():
        assert_step(run, step, weights)
        for number, half in enumerate(halves):
            assert_step(run.of("gradients"), step, by_hand(weights, *half)[1], number)
    assert pythia.analyze("gradient_similarity", run).values.shape == (4, 3)


def test_commands(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a"), write("b", "{}.pt")
    np.savez("batch.npz", x=X)
    shown = json.loads(command("pythia", "show", "a", "--layers", "fc2", "--json")[1])
    assert (shown["steps"], shown["layers"]) == (STEPS, {"fc2.bias": [2], "fc2.weight": [2, 8]})
    assert "  fc1.weight (8, 4)\n" in command("pythia", "show", "a")[1]

    def analyzed(*arguments):
        status, printed, errors = command("pythia", "analyze", *arguments, "--json")
        assert status == 0, errors
        return json.loads(printed)

    rows = analyzed("numpy:max", "a", "--beside", "b", "--steps", "0", "--layers", "fc2.bias")
    largest = WEIGHTS[0]["fc2.bias"].max()
    assert [(row["run"], row["max"]) for row in rows] == [("a", largest), ("b", largest)]
    model = "--model", "tests.pythia.models:Mlp", "--batch", "batch.npz", "--layers", "fc1"
    (row,) = analyzed(
        "norm", "a", "--kind", "activations", "--steps", "2", "--num-samples", "7", *model
    )
    assert row["norm"] == pytest.approx(np.linalg.norm(by_hand(WEIGHTS[2])[0]["fc1"][:7]))
    assert "cannot be found" in command("pythia", "analyze", "no.such:metric", "a")[2]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*(many workers|is deprecated)")
def test_a_torch_loop_and_lightning(tmp_path):
    torch, lightning = pytest.importorskip("torch"), pytest.importorskip("lightning")
    seen = {}

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(1, 3, 2), torch.nn.BatchNorm2d(3)

        def training_step(self, batch):
            return self.norm(self.conv(batch)).relu().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

        def on_train_batch_end(self, *_):
            seen[self.global_step] = self.conv.weight.detach().clone().numpy()
            state = {"model": self.state_dict(), "optimizer": self.optimizers().state_dict()}
            torch.save(state | {"iter": self.global_step}, tmp_path / f"ckpt_{self.global_step}.pt")

    saver = lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1, save_last="link")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(
        default_root_dir=tmp_path / "lightning", max_epochs=3, callbacks=[saver], **quiet
    )
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(8, 1, 4, 4), 2))
    for where, steps in (tmp_path / "lightning", [4, 8, 12]), (f"{tmp_path}/*.pt", list(seen)):
        table = pythia.analyze("nuclear_norm", pythia.run(where))
        assert (table.steps, table.names) == (steps, ["conv.weight"])
        expected = [np.linalg.norm(seen[step].reshape(3, 4), "nuc") for step in steps]
        np.testing.assert_allclose(table.values, [expected], rtol=1e-5)


@pytest.mark.long
def test_transformers_trainer_against_torchs_own_activations_and_gradients(tmp_path, command):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from jaxdata import models, tokens

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.GPTNeoXConfig(vocab_size=32, num_attention_heads=2, **sizes)
    ids = np.random.default_rng(0).integers(32, size=(16, 8))
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True}
    trainer = transformers.Trainer(
        transformers.GPTNeoXForCausalLM(config),
        transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options),
        train_dataset=[{"input_ids": row, "labels": row} for row in ids],
    )
    trainer.train()
    trainer.save_model()  # The last model again, beside the checkpoints.
    model = transformers.GPTNeoXForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    layer, given = model.gpt_neox.layers[0], torch.tensor(ids)
    (result := model(given, labels=given, output_hidden_states=True)).loss.backward()

    with pytest.warns(DataWarning, match="no step in its name: .*model.safetensors"):
        run = pythia.run(tmp_path)
    assert run.steps == [2, 4]
    weights = layer.attention.query_key_value.weight, layer.attention.dense.weight
    circuit = pythia.ov_circuit(*(each.detach().numpy() for each in weights), 2)
    table = pythia.analyze("norm", run, ov=True)
    assert table.values[0, 0] == pytest.approx(np.linalg.norm(circuit), 1e-5)

    def next_token(model, ids):
        return tokens.cross_entropy(model(ids)[:, :-1], ids[:, 1:]).mean()

    glob, like = f"{tmp_path}/checkpoint-*", models.abstract(run.path(2))
    run = pythia.run(glob, model=like, batch=ids, loss=next_token)
    hidden = result.hidden_states[1].detach().numpy()
    np.testing.assert_allclose(run.of("activations").get(2, "layers.0"), hidden, atol=1e-5)
    gradient = run.of("gradients").get(2, "layers.0.up.kernel", 0)
    np.testing.assert_allclose(gradient.T, layer.mlp.dense_h_to_4h.weight.grad, atol=1e-6)
    np.savez(tmp_path / "ids.npz", input_ids=ids)
    model = "--model", "auto", "--batch", tmp_path / "ids.npz", "--layers", "layers.?"
    status, printed, errors = command("pythia", "analyze", "debiased_cka", glob, *model)
    assert (status, printed.split()[-1][:11]) == (0, "4,layers.1,"), errors
