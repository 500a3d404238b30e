"""The demo's tokens: the user's files, or else bytes of text that every Python has."""

import os
from pydoc_data.topics import topics

import numpy as np
from etils import epath

from jaxdata._files.access import cache_folder, is_url
from jaxdata._files.destinations import new_file
from jaxdata.errors import DataError

EOS_ID = 256


def write_builtin_tokens(folder: epath.Path) -> str:
    """Writes Python's language reference as a raw token file, one document a topic."""
    local = cache_folder() if is_url(str(folder)) else folder
    path = os.path.join(local, "python_reference.bin")
    # It is kept, so that a run can continue after Python is upgraded.
    try:
        with new_file(path, overwrite=False) as stream:
            for text in dict.fromkeys(topics.values()):
                stream.write(np.array([*text.encode(), EOS_ID], "<u2").tobytes())
    except DataError:
        if not os.path.isfile(path):  # It is fine if an earlier run or another host wrote it.
            raise
    return path
