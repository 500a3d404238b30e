"""The Hugging Face hub."""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from jaxdata.errors import DataError, require

T = TypeVar("T")

_PATIENCE_SECONDS = 2
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
_FILE_NAME = re.compile(
    r"\.(bin|ckpt|csv|(nd)?json|jsonl|parquet|pth?|safetensors|te?xt|tsv)(\.(bz2|gz|xz|zstd?))?$",
    re.IGNORECASE,
)


class HubUnreachable(DataError):
    pass


def is_hub_id(text: str) -> bool:
    """`owner/name`, or that `@revision`. A mistyped path should not be sent to the hub."""
    local = _FILE_NAME.search(text) or os.path.lexists(text.split("/")[0])
    return bool(_ID.fullmatch(text)) and not local


def client() -> Any:
    """`huggingface_hub`. It is lazy, and has these modules only once they are imported."""
    for module in "constants", "utils":
        require(f"huggingface_hub.{module}", "hf", "Reading from the hub")
    return require("huggingface_hub", "hf", "Reading from the hub")


def promptly(name: str, request: Callable[[], T]) -> T:
    """Makes a first request. The client would retry for long when there is no network at all."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(request())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([result], _PATIENCE_SECONDS).done:
        hub = client()
        try:
            hub.get_session().head(f"{hub.constants.ENDPOINT}/api/datasets/{name}", timeout=10)
        except Exception as error:
            if not wait([result], _PATIENCE_SECONDS).done:
                raise HubUnreachable(
                    f"{name} is on the hub, and {hub.constants.ENDPOINT} cannot be reached "
                    f"({type(error).__name__}). Check the network and any proxy, or give local "
                    "files."
                ) from error
    return result.result()
