"""The main loop of a worker process. It imports neither JAX nor the user's script."""

import contextlib
import dataclasses
import functools
import mmap
import pickle
import struct
import sys
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from jaxdata._loading.workers.making import BLANK
from jaxdata._loading.workers.sharing import Parcel, pack, unpack

CURRENT_ROW = struct.Struct("q")
"""The parent reads this from a shared file if the worker dies."""


def serve(channel: int, setup: int, results: int, status: int) -> None:
    """The arguments are descriptors: a socket, and three shared files."""
    on_row = functools.partial(CURRENT_ROW.pack_into, mmap.mmap(status, CURRENT_ROW.size), 0)
    maker = None
    with Connection(channel) as parent, contextlib.suppress(EOFError, ConnectionError):
        while True:
            if type(task := parent.recv()) is Parcel:  # The data and functions, before any task.
                parcel, maker = task, None
                continue
            try:
                if maker is None:
                    maker = dataclasses.replace(unpack(parcel, setup, mapped=True), on_row=on_row)
                    if torch := sys.modules.get("torch"):
                        torch.set_num_threads(1)
                on_row(BLANK)
                answer = pack(maker.collated(task, maker.rows(task)), results)
            except Exception as error:
                answer = pack(_portable(error), results)
            parent.send(answer)


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, in a form that the parent can unpickle."""
    notes = [
        *getattr(error, "__notes__", ()),
        "In the worker process:\n" + "".join(traceback.format_exception(error)).rstrip(),
    ]
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:  # Such as one whose constructor takes other arguments than it stores.
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.__notes__ = notes
    return copy
