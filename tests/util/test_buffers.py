import jax
import numpy as np

from jaxdata._util import buffers


def take():
    return buffers.empty((300, 100), np.dtype(np.int32))


def test_memory_is_aligned_and_used_again():
    address = take().ctypes.data
    assert address % 64 == 0
    assert take().ctypes.data == address


def test_memory_is_not_used_again_while_a_view_or_a_jax_array_holds_it():
    held = []
    for number in range(6):
        array = take()
        array[:] = number
        held.append(array[1:][::2].T if number % 2 else jax.device_put(array))
    assert [np.unique(each).tolist() for each in held] == [[number] for number in range(6)]
