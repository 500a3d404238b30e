import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdata import DataError
from jaxdata._files.columns import Extent, join
from jaxdata._files.find import find_file
from tests.sizes import shrink


def extent(path, values, header=0):
    path.write_bytes(bytes(header) + values.tobytes())
    return Extent(find_file(str(path)), header, len(values), values.dtype)


@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any),
    kind=st.sampled_from(["mapped", "unaligned", "mixed"]),
    data=st.data(),
)
def test_any_parts_read_like_one_array(tmp_path_factory, sizes, kind, data):
    folder = tmp_path_factory.mktemp("parts")
    whole = np.arange(sum(sizes), dtype="<u2")
    parts = []
    for number, values in enumerate(np.split(whole, np.cumsum(sizes)[:-1])):
        if kind == "mixed":
            values = values.astype(["<u8", ">i4", "u1"][number % 3])
        in_memory = kind == "mixed" and number % 2
        header = 3 if kind == "unaligned" else 16
        parts.append(values if in_memory else extent(folder / str(number), values, header))
    column = join(parts)

    width = data.draw(st.integers(1, len(whole)))
    starts = np.array(data.draw(st.lists(st.integers(0, len(whole) - width))), np.int64)
    lengths = starts % (width + 1)
    assert column.dtype.kind in "iu"
    assert column.windows(starts, width).tolist() == [list(range(s, s + width)) for s in starts]
    expected = [value for s, n in zip(starts, lengths, strict=True) for value in range(s, s + n)]
    assert column.gather(starts, lengths).tolist() == expected
    assert np.concatenate(list(column.chunks())).tolist() == whole.tolist()


def test_batches_read_ahead_arrive_in_order(monkeypatch):
    shrink(monkeypatch, read_ahead_bytes=200)
    starts = np.random.default_rng(0).integers(90, size=(41, 3))
    batches = list(join([np.arange(100)]).window_batches(starts, 2))
    np.testing.assert_array_equal(batches, np.stack([starts, starts + 1], -1))


@pytest.mark.parametrize("header", [0, 1])
def test_a_file_cut_after_opening_is_an_error(tmp_path, header):
    column = join([extent(tmp_path / "a", np.arange(5000), header)])
    (tmp_path / "a").write_bytes(b"cut")
    with pytest.raises(DataError, match="no longer has"):
        column.windows(np.array([4000]), 10)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8"])
@pytest.mark.parametrize("reach", [4000, 4700])
def test_many_ranges_are_gathered_in_strides_unless_one_is_near_the_end(dtype, reach):
    rng = np.random.default_rng(0)
    values = rng.integers(256, size=5000).astype(dtype)
    starts, lengths = rng.integers(reach, size=3000), rng.choice([0, 1, 32, 128, 256, 300], 3000)
    expected = np.concatenate([values[a : a + n] for a, n in zip(starts, lengths, strict=True)])
    np.testing.assert_array_equal(join([values]).gather(starts, lengths), expected, strict=True)
