"""Finding rules

`suggest` with a trace, on the pairs in `tests/ports`, with no rule written. The matcher is tuned on
these pairs, so expect less of it on your own. Times include compiling,
since JAX's caches are cleared for each pair. The difference is the largest in the outputs, as a
share of the largest output, from a separate run of the restored model. The last column is for a
state dict with no trace: "flagged" means that a rule was wrong, and that the result came with the
warning that it is not proved.
"""

import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from harness import print_table

from jaxdata import checkpoints

sys.path.append(str(Path(__file__).parents[2]))
from tests.ports.more_pairs import MORE
from tests.ports.pairs import PAIRS, REAL, like_of, outputs

KINDS = {
    "bert": "NNX encoder on MultiHeadAttention",
    "vit": "NNX encoder, scanned",
    "whisper": "Linen encoder and decoder, automatic names",
    "t5": "Linen encoder and decoder, scanned",
    "gpt2": "NNX decoder, Conv1D split into q, k and v",
    "mixtral": "NNX experts, scanned, fused Einsum",
    "tunix_llama3_fixed": "Tunix's decoder",
    "tunix_qwen3": "Tunix's decoder",
    "lenet": "Linen CNN with a flatten, automatic names",
    "resnet": "NNX CNN",
    "mobilenet": "Linen CNN, Dense for 1x1 convolutions, automatic names",
    "unet": "NNX CNN with transposed convolutions, meaningless names",
    "convnext": "NNX CNN in one Sequential",
    "audio_cnn": "Equinox 1-D CNN",
    "bilstm": "NNX bidirectional LSTM",
    "gru": "Linen GRU",
    "rnn": "NNX SimpleCell, meaningless names",
    "torch_encoder": "Linen encoder, automatic names",
    "distilbert": "NNX encoder, fused q, k and v",
    "mixer": "Linen MLP-Mixer, scanned",
    "clip": "NNX two towers, meaningless names",
    "deep_mlp": "Equinox MLP, meaningless names",
    "llama": "NNX decoder, rotary pairs, fused gate and up",
    "gemma": "NNX decoder on Einsum, 1 + w",
    "neox": "Linen decoder, q, k and v by head, meaningless names",
    "phi3": "NNX decoder, scanned on axis 1, split",
    "qwen_moe": "NNX experts under vmap",
    "mixture": "Linen experts, meaningless names",
}


def difference(pair, like, trace, rules) -> float:
    ours, theirs = outputs(pair, like, checkpoints.restore(trace, like, rules=rules))
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def without_a_trace(pair, like, trace) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            rules = checkpoints.suggest(trace.state_dict, like, *pair.inputs)
    except checkpoints.UndecidedError:
        return "refused"
    return "right" if difference(pair, like, trace, rules) < 1e-4 else "flagged"


def row(name: str, pair) -> tuple[str, ...]:
    like, trace = like_of(pair), checkpoints.record(pair.torch_model, *pair.args, **pair.kwargs)
    jax.clear_caches()
    start = time.perf_counter()
    try:
        rules = checkpoints.suggest(trace, like, *pair.inputs)
        seconds = time.perf_counter() - start
        result = str(len(rules)), f"{seconds:.0f}", f"{difference(pair, like, trace, rules):.0e}"
    except checkpoints.UndecidedError:
        result = "refused", "", ""
    return pair.hub_id or name, KINDS[name], *result, without_a_trace(pair, like, trace)


def main() -> None:
    header = "Pair", "JAX half", "Rules", "Seconds", "Difference", "With no trace"
    print_table("Published weights", header, [row(name, make()) for name, make in REAL.items()])
    tiny = PAIRS | MORE
    print_table("Tiny, with random weights", header, [row(name, tiny[name]()) for name in KINDS])


if __name__ == "__main__":
    main()
