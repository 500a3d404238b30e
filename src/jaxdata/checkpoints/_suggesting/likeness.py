"""Scores how similar two paths are, knowing the synonyms that torch and Flax code use."""

import functools
import re

_MEANINGS = {
    "query": "q wq query queries",
    "key": "k wk key keys",
    "value": "v wv value values",
    "out": "o wo out output",
    "attention": "attn attention att mha sa msa",
    "cross": "cross xattn encdec",
    "mlp": "mlp ffn ffw ff feedforward feed intermediate moe",
    "up": "up wi expand in intermediate",
    "down": "down contract",
    "gate": "gate gating",
    "norm": "norm ln layernorm rmsnorm bn batchnorm gn normalization",
    "embed": "embed emb embedding embeddings embedder wte wpe",
    "token": "tok token tokens word wte vocab",
    "position": "pos position positions positional wpe posemb",
    "segment": "seg segment type",
    "head": "head classifier logits unembed lm",
    "encoder": "enc encoder",
    "decoder": "dec decoder",
    "before": "pre before input",
    "after": "post after",
    "final": "final last f",
    "conv": "conv convolution",
    "linear": "linear dense fc proj projection lin",
    "layer": "layer layers block blocks h",
    "shortcut": "shortcut downsample skip",
}
_WORDS: dict[str, list[str]] = {}
for _meaning, _spellings in _MEANINGS.items():
    for _word in _spellings.split():
        _WORDS.setdefault(_word, []).append(_meaning)
_SAYS_LITTLE = {"linear", "layer", "model", "weight", "kernel", "self", "to"}


@functools.lru_cache(1 << 16)
def _words(path: str) -> dict[str, float]:
    """Each word with its weight. The last name in a path says the most."""
    weights: dict[str, float] = {}
    # Llama's norms are named for where they stand, and most others for what they feed.
    path = path.replace("input_layernorm", "input_attention_norm")
    path = path.replace("post_attention_layernorm", "post_attention_mlp_norm")
    keys = [key for key in path.split(".") if key.strip("{}")]
    for number, key in enumerate(keys):
        for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", key):
            for meaning in _WORDS.get(word.lower(), [word.lower()]):
                weight = 0.2 if meaning in _SAYS_LITTLE or meaning.isdigit() else 1
                weights[meaning] = weight * (2 if number == len(keys) - 1 else 1)
    return weights


def likeness(one: str, other: str) -> float:
    """The similarity of two paths, from 0 to 1.

    >>> likeness("attn.wq", "attention.self.query") > likeness("attn.wq", "attention.self.key")
    True
    """
    ours, theirs = _words(one), _words(other)
    shared = sum(ours[word] + theirs[word] for word in ours.keys() & theirs.keys())
    return shared / (sum(ours.values()) + sum(theirs.values()) or 1)
