"""A hub model with a branch for each step."""

import hashlib
import re

import numpy as np
import pytest

from jaxdata import DataError, checkpoints, pythia
from tests import fake_hub

hub = pytest.importorskip("huggingface_hub")
LARGE = np.ones((1000, 1000), np.float32)


class WithBranches(fake_hub.HubHandler):
    def do_GET(self):
        branches = self.server.branches if "/someone/model/" in self.path else {}
        if not self.path.endswith("/someone/model/refs"):
            self.path = re.sub(
                r"(?<=/revision/)[^/?]+", lambda name: branches.get(name[0], name[0]), self.path
            )
            return super().do_GET()
        if not self.server.lists_branches:
            return self.refuse(403, "Forbidden")
        listed = [
            {"name": n, "ref": f"refs/heads/{n}", "targetCommit": c} for n, c in branches.items()
        ]
        return self.json({"branches": listed, "tags": [], "converts": []})

    do_HEAD = do_POST = do_GET


def branch(server, name, value):
    server.branches[name] = commit = hashlib.sha1(name.encode()).hexdigest()
    server.history[commit] = folder = server.folder / ".history" / commit
    tensors = {"small.weight": np.full((2, 2), value, np.float32), "large.weight": LARGE}
    checkpoints.write(tensors, folder / "model.safetensors")


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "served/someone/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with fake_hub.serving_hub(tmp_path / "served") as server:
        server.RequestHandlerClass, server.lists_branches = WithBranches, True
        server.branches = {"main": fake_hub.COMMIT}
        for step in 1000, 0, 16:
            branch(server, f"step{step}", step)
        fake_hub.connect(server, tmp_path, monkeypatch)
        yield server
    hub.close_session()


def values(where="someone/model", **options):
    run = pythia.run(where, layers="small", **options)
    return dict(zip(run.steps, run.across("small.weight")[:, 0, 0].tolist(), strict=True))


def test_only_the_chosen_layers_are_fetched(server):
    assert values() == {0: 0, 16: 16, 1000: 1000}
    assert 0 < server.sent < LARGE.nbytes / 4
    table = pythia.analyze("distance", "someone/model", steps=16, reference=0, layers="small")
    assert (table.title, table.values.tolist()) == ("Weights against step 0, model", [[32]])


def test_chosen_steps_need_no_list_of_branches_and_downloads_work_offline(server, monkeypatch):
    server.lists_branches = False
    with pytest.raises(DataError, match="does not list the revisions.*Give steps"):
        values()
    assert values(steps=[0, 16]) == values(steps=[0, 16], download=True) == {0: 0, 16: 16}
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("jaxdata._files.hub.file_system._pinned", {})
    assert values(steps=16, download=True) == {16: 16}
    with pytest.raises(DataError, match="cannot be reached"):
        values(steps=16)


def test_other_names_and_what_is_missing(server):
    with pytest.raises(DataError, match="no weights at step 3. Choose among: 0, 16, 1000"):
        values(steps=[0, 3])
    branch(server, "stage2-step16-tokens4B", 5)
    with pytest.raises(DataError, match="has both step16 and stage2-step16-tokens4B at step 16"):
        values()
    assert values("someone/model@stage2-*") == {16: 5}
    with pytest.raises(DataError, match="no revision that matches 'x.' with a step"):
        values("someone/model@x*")
    with pytest.raises(DataError, match="the hub has no such model"):
        values("someone/missing", steps=0)
