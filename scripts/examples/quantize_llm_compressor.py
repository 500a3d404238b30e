"""Quantizes a model to 4 bits with llm-compressor's GPTQ, on a calibration set.

It also rounds the weights with no calibration, to show what the set is worth. Install jaxdata
without the `hf` extra, since llm-compressor brings an older transformers than that asks for.

python scripts/examples/quantize_llm_compressor.py        # SmolLM2-135M, on Python's reference
python scripts/examples/quantize_llm_compressor.py --data train.jsonl --held-out test.jsonl
"""

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from quantize_data import sets_from_arguments
from transformers import AutoModelForCausalLM

from jaxdata import calibration

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
SCHEME = {
    "config_groups": {"all": {"targets": ["Linear"], "weights": WEIGHTS}},
    "ignore": ["lm_head"],
}


@torch.no_grad()
def perplexity(model: torch.nn.Module, rows: calibration.CalibrationSet) -> float:
    batches = torch.tensor(rows.input_ids, dtype=torch.long, device=model.device).split(1)
    return torch.stack([model(ids, labels=ids).loss for ids in batches]).mean().exp().item()


def main() -> None:
    name, rows, held_out = sets_from_arguments(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")

    def load() -> torch.nn.Module:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    before = perplexity(model := load(), held_out)
    oneshot(model=model, recipe=QuantizationModifier(**SCHEME))
    rounded = perplexity(model, held_out)
    oneshot(
        model=(model := load()),
        recipe=GPTQModifier(**SCHEME),
        dataset=rows.to_dataset(padding=False),
        num_calibration_samples=len(rows),
        max_seq_length=rows.input_ids.shape[1],
    )
    print(f"rows {rows.checksum}")
    print(f"held-out perplexity in float32: {before:.2f}")
    print(f"held-out perplexity in int4, rounded: {rounded:.2f}")
    print(f"held-out perplexity in int4, by GPTQ: {perplexity(model, held_out):.2f}")


if __name__ == "__main__":
    main()
