"""Records a sharded model that is seeded by the step, and ends without waiting for the writer."""

import argparse
import itertools
import os
import signal

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata import DataError, pythia
from jaxdata._demo.hosts import join_hosts
from jaxdata._tensors import safetensors
from tests.pythia.models import Mlp, X, Y, loss


def die_in_file(number):
    count, write = itertools.count(1), safetensors.write

    def dying(tensors, stream, notes):
        if next(count) == number:
            stream.write(b"The start of a file.")
            stream.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        write(tensors, stream, notes)

    safetensors.write = dying


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("steps", type=int, nargs=2)
    parser.add_argument("--die-in-file", type=int)
    options = parser.parse_args()
    die_in_file(options.die_in_file)
    join_hosts()
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))

    def sharded(x):
        x, sharding = np.asarray(x), NamedSharding(mesh, PartitionSpec(*mesh.axis_names[: x.ndim]))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    if jax.process_count() > 1:
        with jax.set_mesh(mesh), pytest.raises(DataError, match="different batches"):
            pythia.Recorder(options.folder, batch=X + jax.process_index()).record(0, Mlp())
    recorder = pythia.Recorder(options.folder, batch=(sharded(X), sharded(Y)), loss=loss)
    for step in range(*options.steps):
        model = Mlp(step)
        nnx.update(model, jax.tree.map(sharded, nnx.state(model, nnx.Param)))
        with jax.set_mesh(mesh if step % 2 else None):
            recorder.record(step, model)


if __name__ == "__main__":
    main()
