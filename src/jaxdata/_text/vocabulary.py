"""Identifies a tokenizer's map from tokens to ids, apart from its template and other settings."""

import json
from typing import Any

import numpy as np

from jaxdata._util.fingerprint import fingerprint


def vocabulary_fingerprint(backend: Any) -> str:
    """Manifests hold this as the tokenizer's `vocabulary`, so it may not change."""
    ids = backend.get_vocab()
    tokens = sorted(ids)
    return fingerprint(json.dumps(tokens), np.fromiter(map(ids.get, tokens), "i8"))
