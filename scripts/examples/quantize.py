"""Quantizes the NNX decoder to int8 with qwix, with activation ranges from a calibration set.

python scripts/examples/quantize.py                       # DistilGPT-2, on Python's reference
python scripts/examples/quantize.py --data train.jsonl --held-out test.jsonl
"""

import jax
import numpy as np
import qwix
from flax import nnx
from quantize_data import sets_from_arguments

import jaxdata
from jaxdata import models, tokens

BATCH = 4
RULE = {
    "module_path": "layers/.*",
    "op_names": ["dot_general"],
    "weight_qtype": "int8",
    "act_qtype": "int8",
    "act_static_scale": True,
    "act_calibration_method": "absmax,4",  # qwix keeps the mean of tokens' maxima: leave room.
    "act_batch_axes": (0, 1),  # Otherwise each position gets a scale of its own.
}


@nnx.jit
def loss_of(model: models.Decoder, input_ids: jax.Array) -> jax.Array:
    return tokens.cross_entropy(model(input_ids)[:, :-1], input_ids[:, 1:])


def perplexity(model: models.Decoder, rows: jaxdata.Source) -> float:
    losses = [loss_of(model, batch["input_ids"]) for batch in jaxdata.loader(rows, 1)]
    return float(np.exp(np.mean(losses)))


def quantized(model: models.Decoder, rows: jaxdata.Source) -> models.Decoder:
    # qwix averages with no mask, so it must see neither padded rows nor a filled-up batch.
    batches = jaxdata.loader(rows, BATCH, drop_remainder=True)
    example = rows.read([0])["input_ids"]
    observed = qwix.quantize_model(model, qwix.QtProvider([qwix.QtRule(**RULE)]), example)
    for batch in batches:
        loss_of(observed, batch["input_ids"])
    result = qwix.quantize_model(model, qwix.PtqProvider([qwix.QuantizationRule(**RULE)]), example)
    params, ranges = (nnx.to_pure_dict(nnx.state(observed, k)) for k in (nnx.Param, qwix.QuantStat))
    nnx.update(result, qwix.quantize_params(params, result, ranges))
    return result


def main() -> None:
    name, rows, held_out = sets_from_arguments(__doc__, "distilbert/distilgpt2")
    model = models.from_pretrained(name)
    print(f"rows {rows.checksum}")
    print(f"held-out perplexity in float32: {perplexity(model, held_out):.2f}")
    print(f"held-out perplexity in int8: {perplexity(quantized(model, rows), held_out):.2f}")


if __name__ == "__main__":
    main()
