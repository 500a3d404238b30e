"""Tokenizes documents as the tokenizer does by default, and no more of them than is needed."""

import array
import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._text import tokenizers
from jaxdata._text.chat import ChatTemplate
from jaxdata._text.chats.messages import Message
from jaxdata._text.special_tokens import Backends
from jaxdata._util.threads import map_ahead
from jaxdata.calibration._documents import Document
from jaxdata.errors import DataError, checked_pad_id

MARGIN = 256  # Tokens this far before a cut in the text are the same as without the cut.
MOST_CHARACTERS = 1 << 22
_CHUNK_CHARACTERS = (1 << 17) * max(os.cpu_count() or 1, 2)  # Enough to keep every core busy.


class EncodedDocument(NamedTuple):
    document: Document
    ids: np.ndarray


class DocumentEncoder:
    def __init__(
        self,
        tokenizer: Any,
        bos_each_row: bool,
        chat_template: str | None,
        parse_special_tokens: bool | None,
    ) -> None:
        self._tokenizer = tokenizer
        self.name = tokenizers.name_of(self._tokenizer)
        self._chat = functools.cache(
            functools.partial(ChatTemplate.of, self._tokenizer, chat_template)
        )
        self._backend = tokenizers.plain_backend(self._tokenizer)
        self.prefix, self.suffix = tokenizers.frame(self._backend)
        self._chosen = None  # With no choice, the tokenizer's own setting decides.
        if parse_special_tokens is not None:
            self._chosen = Backends(self._backend, parse_special_tokens)
        self.row_start: list[int] = []
        self._adds_bos = bool(self.prefix)
        if bos_each_row:
            self.row_start, self.prefix = self.prefix or [self._bos_id()], []
        self._prepared: dict[tuple[str, bool], np.ndarray] = {}
        self._prepared_most = 0
        self._characters = self._tokens = 1

    @property
    def characters_a_token(self) -> float:
        """The average in the text that was tokenized so far."""
        return self._characters / self._tokens

    def render(self, messages: list[Message], tools: Any) -> str:
        """A chat's text, as `encode` takes it."""
        if self._chosen:
            messages, tools = self._chosen.escape([messages, tools])
        return self._chat(bool(tools)).text(messages, tools)

    def pad_id(self, given: int | None) -> int:
        stored = (getattr(self._tokenizer, f"{name}_token_id", None) for name in ("pad", "eos"))
        return checked_pad_id(next((each for each in (given, *stored) if each is not None), 0))

    def _bos_id(self) -> int:
        if (bos_id := getattr(self._tokenizer, "bos_token_id", None)) is None:
            raise DataError(f"The tokenizer {self.name} has no BOS token. Leave out bos='row'.")
        return bos_id

    def encode(self, documents: Sequence[Document], most: int) -> list[np.ndarray]:
        """Returns each document's ids. If it has more than `most`, later ones may be missing."""
        known = self._prepared if most <= self._prepared_most else {}
        found = [known.get(document[:2]) for document in documents]
        missing = [each for each, ids in zip(documents, found, strict=True) if ids is None]
        new = iter(self._tokenized(missing, most))
        return [next(new) if ids is None else ids for ids in found]

    def prepare(self, documents: Sequence[Document], most: int) -> None:
        """Tokenizes documents that `encode` will probably be asked for, and forgets others."""
        distinct = {document[:2]: document for document in documents}
        with contextlib.suppress(DataError):  # `encode` raises it, if that document is needed.
            encoded = self.encode(list(distinct.values()), most)
            self._prepared, self._prepared_most = dict(zip(distinct, encoded, strict=True)), most

    def _tokenized(self, documents: Sequence[Document], most: int) -> list[np.ndarray]:
        if self._chosen is None:
            return self._encode(self._backend, documents, most)
        found: dict[int, np.ndarray] = {}
        for is_chat in {document.is_chat for document in documents}:
            backend = self._chosen.for_escaped_chats if is_chat else self._chosen.for_text
            own = [i for i, document in enumerate(documents) if document.is_chat == is_chat]
            found |= dict(
                zip(own, self._encode(backend, [documents[i] for i in own], most), strict=True)
            )
        return [found[i] for i in range(len(documents))]

    def _encode(self, backend: Any, documents: Sequence[Document], most: int) -> list[np.ndarray]:
        """With two threads, the tokenizer has its next chunk while Python unpacks the last."""
        chunks: list[list[Document]] = []
        room = 0
        for document in documents:
            if room <= 0:
                chunks.append([])
                room = _CHUNK_CHARACTERS
            chunks[-1].append(document)
            room -= min(len(document.text), 6 * (most + MARGIN))
        encode = functools.partial(self._encode_chunk, backend, most)
        encoded = (
            map_ahead(encode, chunks, ahead=3, threads=2) if chunks[1:] else map(encode, chunks)
        )
        return list(itertools.chain.from_iterable(encoded))

    def _encode_chunk(self, backend: Any, most: int, documents: list[Document]) -> list[np.ndarray]:
        found: dict[int, np.ndarray] = {}
        characters = 6 * (most + MARGIN)
        while left := [i for i in range(len(documents)) if i not in found]:
            texts = [documents[i].text[:characters] for i in left]
            records = [documents[i].record for i in left]
            encodings = tokenizers.encode(backend.encode_batch_fast, texts, records)
            self._characters += sum(map(len, texts))
            self._tokens += sum(map(len, encodings))
            for i, encoding in zip(left, encodings, strict=True):
                if len(documents[i].text) <= characters or len(encoding) > most + MARGIN:
                    found[i] = self._framed(encoding.ids, documents[i].is_chat)
            characters *= 4
        return [found[i] for i in range(len(documents))]

    def _framed(self, ids: list[int], is_chat: bool) -> np.ndarray:
        if not is_chat:
            ids = self.prefix + ids + self.suffix if self.prefix or self.suffix else ids
        (values := array.array("I")).fromlist(ids)  # Several times as quick as NumPy's own way.
        found = np.frombuffer(values, np.int32)
        return self.after_row_start(found) if is_chat and self._chats_have_bos else found

    @functools.cached_property
    def _chats_have_bos(self) -> bool:
        """Whether a chat starts with a real BOS, and not one that opens each turn as in SmolLM2."""
        return self._adds_bos or "bos_token" in self._chat(False).source

    def after_row_start(self, ids: np.ndarray) -> np.ndarray:
        count = len(self.row_start)
        return ids[count:] if ids[:count].tolist() == self.row_start else ids


class Supply:
    """Tokenizes documents in batches that shrink as the need is met, and skips short ones."""

    def __init__(self, encoder: DocumentEncoder, min_length: int) -> None:
        self._encoder = encoder
        self._min_length = min_length
        self.too_short = 0
        self._characters = self._gained = 0

    def take(
        self, documents: Iterator[Document], wanted: int, most: int, *, by_document: bool = False
    ) -> Iterator[EncodedDocument]:
        """Yields documents until there are `wanted` tokens, or with `by_document`, documents.

        A long document may be cut short, but never to fewer than `most` tokens.
        """
        while wanted > 0:
            batch = self._next_batch(documents, wanted, 6 * most)
            if not batch:
                return
            encoded = self._encoder.encode(batch, max(most, self._min_length))
            for document, ids in zip(batch, encoded, strict=True):
                gain = 1 if by_document else len(ids)
                if len(ids) < self._min_length:
                    self.too_short += wanted > 0
                    continue
                self._gained += gain
                if wanted > 0:
                    wanted -= gain
                    yield EncodedDocument(document, ids)

    def _next_batch(self, documents: Iterator[Document], wanted: int, cut: int) -> list[Document]:
        expected = wanted * self._characters / max(self._gained, 1)
        # The estimate is rough at first, and an excess is wasted, so a batch aims a little low.
        room = min(0.97 * expected, 32 * self._characters, MOST_CHARACTERS)
        batch = []
        for document in documents:
            batch.append(document)
            self._characters += (size := min(len(document.text), cut))
            if (room := room - size) <= 0:
                break
        return batch
