"""A Trainer's folder has neither the names of its optimizer's parameters nor their order."""

import functools

import numpy as np
import optax
import pytest
from flax import nnx

from jaxdata import DataError, DataWarning
from jaxdata.checkpoints import metadata, read, restore, restore_optimizer
from jaxdata.checkpoints._resuming.order import WORDS
from tests.checkpoints.resuming import twins
from tests.checkpoints.resuming.twins import AFTER, BEFORE, CONSTANT_RATE_IS_MEANT, DATA, RATE, Net
from tests.optional import torch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::(torch|transformers).*")]

CLIP = 0.5


def clipped_adamw(rate):
    adamw = optax.adamw(rate, weight_decay=0.3, mask=twins.matrices)
    return optax.chain(optax.clip_by_global_norm(CLIP), adamw)


def trained(folder, model, rows, steps, **options):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=RATE,
        weight_decay=0.3,
        max_grad_norm=CLIP,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        remove_unused_columns=False,
        **options,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return trainer


def test_the_next_losses(tmp_path):
    model, losses = twins.torch_net(), []
    forward = model.forward

    def loss_of(row):
        x, y = torch.tensor(DATA[len(losses)])
        losses.append((loss := ((forward(x) - y) ** 2).mean()).item())
        return {"loss": loss}

    model.forward = loss_of
    trained(tmp_path, model, [{"row": 0}] * 8, BEFORE + AFTER, save_steps=BEFORE)
    path = tmp_path / f"checkpoint-{BEFORE}"
    found = metadata(path)
    assert (found["step"], found["scheduler"]["last_epoch"]) == (BEFORE, BEFORE)
    assert found["arguments"]["lr_scheduler_type"] == "linear"
    assert len(found["log_history"]) == BEFORE

    schedule = optax.linear_schedule(RATE, 0, BEFORE + AFTER)
    flax = restore(path, Net)
    unclipped = optax.adamw(schedule, weight_decay=0.3, mask=twins.matrices)
    with pytest.warns(DataWarning, match=r"chain optax.clip_by_global_norm\(0.5\)"):
        restore_optimizer(path, unclipped, flax, weights=model.state_dict())
    optimizer = nnx.Optimizer(flax, clipped_adamw(schedule), wrt=nnx.Param)
    with pytest.raises(DataError, match="does not keep the model's order"):
        restore_optimizer(path, optimizer, flax)
    optimizer = restore_optimizer(path, optimizer, flax, weights=model.state_dict())
    twins.assert_same(twins.train(flax, optimizer), losses[BEFORE:])


@pytest.mark.parametrize("model_type", WORDS)
@CONSTANT_RATE_IS_MEANT
def test_common_models_need_no_names(tmp_path, model_type):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **tokens)
    task = "SequenceClassification" if model_type == "bert" else "CausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    rows = [{"input_ids": [1, 2, 3], "labels": 1 if model_type == "bert" else [1, 2, 3]}] * 8
    trainer = trained(tmp_path, model, rows, 1, save_steps=1)

    # With torch's own names and layouts, so that only the pairing is tested.
    stored = read(tmp_path / "checkpoint-1")
    like = {name: stored[name] for name in stored}
    moments = restore_optimizer(tmp_path / "checkpoint-1", clipped_adamw(RATE), like)[1][0].mu
    for name, moment in moments.items():
        renames = {".gamma": ".weight", ".beta": ".bias", "embed_out": "lm_head"}
        if name not in model.state_dict():
            name = functools.reduce(lambda n, old: n.replace(old, renames[old]), renames, name)
        expected = trainer.optimizer.state[model.get_parameter(name)]["exp_avg"]
        np.testing.assert_array_equal(moment, expected, name)
