"""The demo's tokens: the user's files, or else bytes of text that every Python has."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from jaxdata.storage.atomic import atomic_write

EOS_ID = 256


def write_builtin_tokens(folder: Path) -> Path:
    """Writes Python's language reference as a raw token file, one document a topic."""
    path = folder / "python_reference.bin"
    if not path.exists():  # Kept, so that a run can continue after Python is upgraded.
        with atomic_write(path) as stream:
            for text in dict.fromkeys(topics.values()):
                stream.write(np.array([*text.encode(), EOS_ID], "<u2").tobytes())
    return path
