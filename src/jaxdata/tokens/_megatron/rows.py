"""`megatron`: from the arguments of a Megatron run to its rows."""

import itertools
import math
import numbers
import re
from collections.abc import Sequence

import numpy as np

from jaxdata._util.tokenizer_identity import warn_of_other_tokenizers
from jaxdata.errors import DataError, check_choice, warn, whole_number
from jaxdata.tokens._corpora.corpus import Corpus, Subset
from jaxdata.tokens._megatron.blend import Blend
from jaxdata.tokens._megatron.epochs import Epochs, Sampling
from jaxdata.tokens._rows.blocks import plain_documents

_PARTS = ("train", "valid", "test")


def megatron(
    corpus: Corpus | Sequence[Corpus],
    length: int,
    *,
    num_samples: int | None,
    seed: int = 1234,
    split: str = "100,0,0",
    part: str = "train",
    weights: Sequence[float] | None = None,
    surplus: float = 0.005,
    segments: bool = False,
) -> Epochs | Blend:
    """Makes a source of the rows of Megatron's `GPTDataset` or `BlendedDataset`, in its order.

    The order depends on every argument but `segments`, so give those of the run. The rows are
    already shuffled, so give the loader no seed.

    Args:
        corpus: One corpus, or a list with one for each prefix in `--data-path`. Several are
            blended.
        length: The run's `--seq-length`.
        num_samples: For training, the run's `--train-samples`, or its `--train-iters` times the
            global batch size. None means one epoch.
        seed: The run's `--seed`.
        split: The run's `--split`, such as `"969,30,1"`.
        part: Which part of the split to give: `"train"`, `"valid"` or `"test"`.
        weights: The weights in `--data-path`. Without them, a blend is one epoch of each corpus.
        surplus: The run's `--mid-level-dataset-surplus`.
        segments: Whether to keep documents apart, as in `blocks`. It stands for
            `--reset-position-ids`, `--reset-attention-mask` and `--eod-mask-loss` together.

    Returns:
        A source of rows with `input_ids` and `target_ids`, and for a blend `source_id`. As in
            Megatron, there may be more rows than `num_samples`.
    """
    given = corpus if isinstance(corpus, list | tuple) and corpus else [corpus]
    corpora = [plain_documents(each, "megatron") for each in given]
    warn_of_other_tokenizers({each.name: each.tokenizer_note for each in corpora})
    length, share = whole_number("length", length), _share(split, part)
    if share[1] - share[0] < 1 and (
        subsets := [each for each in corpora if isinstance(each, Subset)]
    ):
        warn(
            f"split={split!r} divides the {subsets[0].name}, so it holds out other documents "
            "than in the whole corpus. To keep a run's held-out documents, give the whole corpus."
        )
    size = None if num_samples is None else whole_number("num_samples", num_samples)
    if whole_number("seed", seed, 0) >= 2**32:
        raise DataError(f"seed must be below 2**32, as Megatron's is, not {seed}.")

    def epochs(corpus: Corpus, size: int | None) -> Epochs:
        return Epochs(corpus, Sampling(length, size, int(seed), share), bool(segments))

    if weights is None and len(corpora) == 1:
        return epochs(corpora[0], size)
    if weights is None:
        parts = [epochs(each, None) for each in corpora]
        sizes = [len(each) for each in parts]
        return Blend(parts, _normalized(sizes), min(size or sum(sizes), sum(sizes)), size is None)
    if size is None:
        raise DataError("A blend with weights needs num_samples. Give that of the run.")
    if not _is_positive(1 + surplus):
        raise DataError(f"surplus must be a number above -1, not {surplus!r}.")
    if len(weights) != len(corpora) or not all(map(_is_positive, weights)):
        raise DataError(
            f"weights must be a list of {len(corpora)} numbers above 0, one for each corpus, not "
            f"{weights!r}."
        )
    shares = _normalized(weights)
    sizes = [math.ceil(size * each) for each in shares]
    parts = [epochs(c, math.ceil(n * (1 + surplus))) for c, n in zip(corpora, sizes, strict=True)]
    # Megatron normalizes twice, and the last bit can decide a tie.
    return Blend(parts, _normalized(shares), sum(sizes), False)


def _share(split: str, part: str) -> tuple[float, float]:
    """Where `part` of the split begins and ends, as fractions of the corpus."""
    check_choice("part", part, _PARTS)
    number = r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*"
    sizes = [0.0]
    if isinstance(split, str) and re.fullmatch(f"{number}([,/ ]{number}){{0,2}}", split):
        sizes = list(map(float, re.findall(number, split)))
    if not any(sizes):
        raise DataError(f"split must be text with up to three sizes, as '969,30,1', not {split!r}.")
    bounds = [0.0, *itertools.accumulate(_normalized([*sizes, 0, 0][:3]))]
    low, high = bounds[_PARTS.index(part) :][:2]
    if low == high:
        raise DataError(f"split={split!r} leaves nothing for {part!r}. Give the run's --split.")
    return low, high


def _is_positive(weight: object) -> bool:
    return isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf


def _normalized(weights: Sequence[float]) -> list[float]:
    values = np.array(weights, np.float64)
    return (values / values.sum()).tolist()
