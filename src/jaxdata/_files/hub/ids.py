"""Tells the name of a repository on the hub from a path."""

import os
import re

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


_FILE_NAME = re.compile(
    r"\.(alm|arrow|bin|ckpt|csv|ds|idx|(nd)?json|jsonl|msgpack|np[yz]|parquet|pkl|pth?|safetensors"
    r"|tar|te?xt|tsv)(\.(bz2|gz|xz|zstd?))?$",
    re.IGNORECASE,
)


def is_hub_id(text: str) -> bool:
    """`owner/name` or `owner/name@revision`, unless that path exists or is named like a file."""
    return bool(_ID.fullmatch(text)) and not _FILE_NAME.search(text) and not os.path.lexists(text)
