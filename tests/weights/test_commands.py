import numpy as np

from jaxdata import weights
from tests.helpers import DATA
from tests.optional import torch

ZOO = DATA / "rpg/zoo"
FIRST = min(ZOO.iterdir())


def test_rpgs_cache_serves_as_a_tokenizer(command, tmp_path):
    cache, tokens, back = DATA / "rpg/structure.cache", tmp_path / "t.npy", tmp_path / "a.pth"
    options = "--token-size", 16, "--granularity", 1
    assert command("weights", "encode", cache, FIRST, tokens, *options)[0] == 0
    assert command("weights", "decode", cache, tokens, back, *options)[0] == 0
    torch.testing.assert_close(torch.load(back), dict(torch.load(FIRST)))


def test_fit_refuses_its_destination_before_reading_the_zoo(command, tmp_path):
    (tmp_path / "t.json").write_text("kept")
    (broken := tmp_path / "broken.pt").write_text("This would fail first, if it were read.")
    assert "t.json exists" in command("weights", "fit", broken, tmp_path / "t.json")[2]
    assert "is a folder" in command("weights", "fit", broken, tmp_path, "--overwrite")[2]


def test_decode_writes_no_nan_or_infinity(command, tmp_path):
    tree = {"w": np.arange(3, dtype="f2")}
    weights.fit([tree], token_size=4).save(tmp_path / "t.json")
    for tokens, status in (([0, np.nan, 0, 0], 1), ([0, 1e6, 0, 0], 1), ([0, 0, 0, np.nan], 0)):
        np.save(tmp_path / "t.npy", [tokens])
        paths = (tmp_path / name for name in ("t.json", "t.npy", "a.pt"))
        assert command("weights", "decode", *paths)[0] == status
        assert (tmp_path / "a.pt").exists() == (status == 0)
