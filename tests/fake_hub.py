"""As much of the Hugging Face hub as reading needs, served from a folder on loopback."""

import contextlib
import hashlib
import importlib
import json
import shutil
import urllib.parse

from tests.servers import Handler, serving

COMMIT = "c0ffee" * 6 + "1234"


class HubHandler(Handler):
    """`folder/owner/name` is a repository. One named `gated` wants the token `hf_secret`."""

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        parts = urllib.parse.unquote(url.path).removeprefix("/api").split("/")[1:]
        parts = parts[parts[0] in ("datasets", "models") :]
        action, revision, *rest = parts[2:] or ["", "main"]
        root = self.server.folder.joinpath(*parts[:2])
        if revision in self.server.history:
            root = self.server.history[revision]
        commit = self.commit = revision if revision in self.server.history else self.server.commit
        self.server.log.append((self.command, action, "/".join(rest), self.headers["Range"]))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        if self.server.hang_ups:
            self.server.hang_ups -= 1
            self.close_connection = True
            return None
        if limit := self.server.limit(action):
            return self.answer(429, b"", limit)
        if not root.is_dir():
            return self.refuse(404, "RepoNotFound")
        if root.name == "gated" and self.headers["Authorization"] != "Bearer hf_secret":
            return self.refuse(401, "GatedRepo")
        if revision not in ("main", "v1", commit):
            return self.refuse(404, "RevisionNotFound")
        path = root.joinpath(*rest)
        if action == "paths-info":
            asked = json.loads(body) if body[0] == "{" else urllib.parse.parse_qs(body)
            paths = asked["paths"] if isinstance(asked["paths"], list) else [asked["paths"]]
            return self.json([entry(root, root / each) for each in paths if (root / each).exists()])
        if not path.exists():
            return self.refuse(404, "EntryNotFound")
        if action == "tree":
            deep = "recursive=true" in url.query.lower()
            return self.json([entry(root, each) for each in path.glob("**/*" if deep else "*")])
        if action != "resolve":
            return self.json({"id": "/".join(parts[:2]), "sha": commit, "siblings": []})
        headers = {"ETag": f'"{entry(root, path)["oid"]}"', "X-Repo-Commit": commit}
        if self.server.store:
            address = f"{self.server.store.url}/{path.relative_to(self.server.folder).as_posix()}"
            headers |= {"X-Linked-Size": path.stat().st_size}
            return self.answer(302, b"", headers | {"Location": address + self.server.signature})
        if self.command == "HEAD":
            return self.answer(200, b"", headers | {"Content-Length": path.stat().st_size})
        if not self.headers["Range"]:
            return self.answer(200, path.read_bytes(), headers)
        self.path = "/" + path.relative_to(self.server.folder).as_posix()
        return super().do_GET()

    do_HEAD = do_POST = do_GET

    def refuse(self, status, code):
        self.answer(status, b"", {"X-Error-Code": code, "X-Repo-Commit": self.commit})

    def json(self, value):
        self.answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})


def entry(root, path):
    name = path.relative_to(root).as_posix()
    kind, size = ("directory", 0) if path.is_dir() else ("file", path.stat().st_size)
    oid = hashlib.sha1(f"{name} {path.stat().st_mtime_ns}".encode()).hexdigest()
    return {"type": kind, "path": name, "size": size, "oid": oid}


@contextlib.contextmanager
def serving_hub(folder):
    with serving(folder, handler=HubHandler) as server:
        server.log, server.store = [], None  # With a store, files are redirected to it.
        server.signature = ""  # The query of those addresses.
        server.commit, server.history = COMMIT, {}
        server.limit = lambda action: None  # The headers of a 429, or None to answer.
        server.hang_ups = 0
        yield server


def push(server, name):
    """Starts a new commit of a repository. The last one keeps the files as they are now."""
    old = server.folder / ".history" / server.commit
    server.history[server.commit] = shutil.copytree(server.folder / name, old)
    server.commit = hashlib.sha1(server.commit.encode()).hexdigest()


def connect(server, home, monkeypatch):
    """Makes `huggingface_hub` in this process talk to nothing but `server`."""
    constants = importlib.import_module("huggingface_hub.constants")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    # jaxdata keeps these by address, and an earlier server may have had the same port.
    monkeypatch.setattr("jaxdata._files.hub.files._redirects", {})
    monkeypatch.setattr("jaxdata._files.hub.file_system._pinned", {})


def environment(server, home):
    """For a new process, which then talks to nothing but `server`."""
    return {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
    }
