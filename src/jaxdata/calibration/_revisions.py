"""The commit of a tokenizer from the hub, so that a recipe survives a later push."""

import os
import re
from typing import Any

from jaxdata._files.hub.client import client
from jaxdata._text import tokenizers
from jaxdata.errors import DataError, require

_SNAPSHOT = re.compile(r"[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]")


def load_tokenizer(given: Any, revision: str | None) -> tuple[Any, str | None]:
    """Returns the tokenizer, and its commit on the hub if that is known."""
    is_named = isinstance(given, str) and not os.path.exists(os.path.expanduser(given))
    if revision is None:
        tokenizer = tokenizers.load(given)
    elif is_named and isinstance(revision, str):
        tokenizer = _at_revision(given, revision)
    else:
        raise DataError(
            "tokenizer_revision is a branch, tag or commit of a tokenizer that is given by its "
            "hub name. Leave it out for a path or an object."
        )
    if not (name := tokenizers.name_of(tokenizer)) or os.path.exists(name):
        return tokenizer, None
    # transformers keeps no commit, but it may keep the path of a file in the cache.
    paths = [v for k, v in getattr(tokenizer, "init_kwargs", {}).items() if k.endswith("_file")]
    # An object may have been loaded at any revision, so the cache does not show its commit.
    if is_named:
        cached = client().try_to_load_from_cache
        files = "tokenizer.json", "tokenizer_config.json"
        paths += [cached(given, file, revision=revision) for file in files]
    found = (_SNAPSHOT.search(path) for path in paths if isinstance(path, str))
    return tokenizer, next((each[1] for each in found if each), None)


def _at_revision(name: str, revision: str) -> Any:
    transformers = require("transformers", "hf", "Loading a tokenizer")
    try:
        return transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise DataError(
            f"The tokenizer {name} cannot be loaded at the revision {revision}: "
            f"{str(error).strip()}\nCheck both, and for a gated model run `hf auth login`. To "
            "follow a recipe with the newest revision or a copy, give the tokenizer (--tokenizer)."
        ) from error
