"""Decodes a corpus's first examples and marks the loss, for `--show` and `--dry-run`."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxdata.cli.output import printable
from jaxdata.errors import DataError, warn, whole_number

if TYPE_CHECKING:
    from jaxdata.tokens import Corpus

_MOST_READ = 1 << 17  # Tokens read of a document. In a file with no index, one may have billions.
_LONGEST_SPAN, _MOST_SPANS = 160, 60
_CONTEXT = 8
# A tokenizer that was made in memory has only the name of its class in the manifest.
_CLASS_NAME = re.compile(r"\w*Tokenizer\w*")


class _ShownToken(NamedTuple):
    id: int
    trained: bool
    sequence: int
    """The number of its sequence, among those that were packed into the example."""


def show_examples(
    corpus: "Corpus", count: int, tokenizer: Any = None, as_json: bool = False
) -> str:
    """Formats the first `count` items. `tokenizer` is a name, an object, or None for its own."""
    count = min(whole_number("--show", count), len(corpus))
    decoder = _SpanDecoder(corpus, tokenizer)
    sides = ("chosen", "rejected") if corpus.kind == "pairs" else (None,)
    items = [
        {"index": index, **({"side": side} if side else {}), **_item(corpus, number, decoder)}
        for number, (index, side) in enumerate(itertools.product(range(count), sides))
    ]
    decoder.warn_if_wrong_tokenizer()
    if as_json:
        return json.dumps(items, indent=2)
    return "\n\n".join("\n".join(_lines(corpus.kind[:-1], item)) for item in items)


def _item(corpus: "Corpus", document: int, decoder: "_SpanDecoder") -> dict[str, Any]:
    start, stop = int(corpus.ends[document - 1]) if document else 0, int(corpus.ends[document])
    unread = max(stop - start - _MOST_READ, 0)
    tokens = list(_tokens(corpus, start, stop - unread))
    ids, spans, low = [token.id for token in tokens], list[dict[str, Any]](), 0
    for (trained, sequence), run in itertools.groupby(tokens, lambda token: token[1:]):
        high = low + len(list(run))
        cuts = [low, high]
        if high - low > _LONGEST_SPAN * 3 // 2:
            cuts[1:1] = low + _LONGEST_SPAN // 2, high - _LONGEST_SPAN // 2
        for number, (first, last) in enumerate(itertools.pairwise(cuts)):
            text = None if number == 1 else decoder.text(ids, first, last)
            spans.append(_span(text, last - first, trained, sequence))
        low = high
    if len(spans) > _MOST_SPANS + 1:
        middle = slice(_MOST_SPANS // 2, -_MOST_SPANS // 2)
        spans[middle] = [_span(None, sum(span["tokens"] for span in spans[middle]))]
    return {
        "tokens": len(tokens) + unread,
        "trained": None if unread else sum(token.trained for token in tokens),
        "spans": spans + [_span(None, unread)] * bool(unread),
    }


def _span(
    text: str | None, tokens: int, trained: bool | None = None, sequence: int | None = None
) -> dict[str, Any]:
    return {"text": text, "tokens": tokens, "trained": trained, "sequence": sequence}


def _tokens(corpus: "Corpus", start: int, stop: int) -> Iterator[_ShownToken]:
    """Merges inputs and targets into one sequence, and marks the tokens that get loss."""
    import numpy as np

    if start == stop:
        return
    values = {key: column.slice(start, stop) for key, column in corpus.columns.items()}
    inputs = corpus.check_ids(values["input_ids"]).tolist()
    targets = values["target_ids"].tolist() if corpus.is_shifted else inputs[1:]
    places = np.arange(start, start + len(targets))
    counted = corpus.has_targets(places, np.ones_like(places)).tolist()
    starts = values.get("segment_starts", np.zeros(len(inputs), int)) != 0
    sequences = (np.cumsum(starts) - starts[0]).tolist()
    last = None
    for given, target, counts, sequence in itertools.zip_longest(
        inputs, targets, counted, sequences, fillvalue=-1
    ):
        if last != (given, sequence):  # Otherwise it was just yielded, as a target.
            yield _ShownToken(given, False, sequence)
        last = (target, sequence)
        if target >= 0:
            yield _ShownToken(target, bool(counts), sequence)


class _SpanDecoder:
    """Decodes spans of ids into text. With no tokenizer, it prints the ids."""

    def __init__(self, corpus: "Corpus", given: Any) -> None:
        from jaxdata._text import tokenizers

        self._corpus, self._unknown = corpus, set[int]()
        self._tokenizer = _own_tokenizer(corpus) if given is None else tokenizers.load(given)
        self._backend = None if self._tokenizer is None else tokenizers.backend_of(self._tokenizer)

    def text(self, ids: list[int], start: int, stop: int) -> str:
        if self._backend is None:
            return " ".join(map(str, ids[start:stop]))
        # Decoded alone, a span could lose the space before it, or half of a character.
        context = max(start - _CONTEXT, 0)
        before, whole = self._decoded(ids[context:start]), self._decoded(ids[context:stop])
        return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071

    def _decoded(self, ids: list[int]) -> str:
        backend: Any = self._backend
        texts = []
        # The tokenizer would leave out an id that it does not have.
        for known, run in itertools.groupby(ids, lambda id: backend.id_to_token(id) is not None):
            if known:
                texts.append(backend.decode(list(run), skip_special_tokens=False))
            else:
                self._unknown.update(unknown := list(run))
                texts += [f"<id {id}>" for id in unknown]
        return "".join(texts)

    def warn_if_wrong_tokenizer(self) -> None:
        from jaxdata._text import tokenizers
        from jaxdata._text.vocabulary import vocabulary_fingerprint

        if self._backend is None:
            return
        note, name = self._corpus.tokenizer or {}, tokenizers.name_of(self._tokenizer)
        eos_id, own_eos_id = self._corpus.eos_id, getattr(self._tokenizer, "eos_token_id", None)
        if self._unknown:
            cause = f"has no token with the id {min(self._unknown)}"
        elif "vocabulary" in note:
            if note["vocabulary"] == vocabulary_fingerprint(self._backend):
                return
            cause = "has another vocabulary than the manifest records"
        elif not note:
            return
        elif None not in (eos_id, own_eos_id) and eos_id != own_eos_id:
            cause = f"ends a text with the id {own_eos_id}, and the corpus with {eos_id}"
        elif name and name != note["name"]:
            cause = "has another name, and the corpus records no vocabulary to compare"
        else:
            return
        made = f", which was made with {note['name']!r}" if note else ""
        warn(
            f"The tokenizer {name or 'that was given'} may not be that of {self._corpus.name}"
            f"{made}: it {cause}. The text may be wrong; give the right one with --tokenizer."
        )


def _own_tokenizer(corpus: "Corpus") -> Any:
    from jaxdata._text import tokenizers

    name = (corpus.tokenizer or {}).get("name")
    if not name or (_CLASS_NAME.fullmatch(name) and not os.path.exists(name)):
        warn(f"{corpus.name} names no tokenizer, so its ids are shown. For text, give --tokenizer.")
        return None
    try:
        return tokenizers.load(name)
    except DataError as error:
        raise DataError(
            f"{corpus.name} was made with the tokenizer {name}. If that has moved, give its place "
            f"with --tokenizer. {error}"
        ) from error


def _lines(noun: str, item: dict[str, Any]) -> Iterator[str]:
    """Yields the lines for one item. The marks go in a margin, so no text can be taken for one."""
    side = f", {item['side']}" if "side" in item else ""
    trained = "" if item["trained"] is None else f", {item['trained']:,} trained"
    yield f"{noun} {item['index']}{side}: {item['tokens']:,} tokens{trained}"
    sequence = 0
    for span in item["spans"]:
        if span["sequence"] not in (None, sequence):
            sequence = span["sequence"]
            yield f"{'':8}+ sequence {sequence}"
        margin = "trained" if span["trained"] else ""
        if span["text"] is None:
            yield f"{margin:8}: {span['tokens']:,} tokens not shown"
            continue
        for line in re.findall(r"[^\n]*\n|[^\n]+", span["text"]) or [""]:
            escaped = printable(line.replace("\n", "\\n"))
            yield f"{margin:8}| " + re.sub(" $", r"\\x20", escaped)
