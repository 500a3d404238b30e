"""As much of the Hugging Face hub as reading a data set needs, served from a folder on loopback."""

import contextlib
import hashlib
import json
import urllib.parse

from tests.servers import Handler, serving

COMMIT = "c0ffee" * 6 + "1234"


class HubHandler(Handler):
    """`folder/owner/name` is a repository. One named `gated` wants the token `hf_secret`."""

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        parts = urllib.parse.unquote(url.path).removeprefix("/api").split("/")[2:]
        root, (action, revision, *rest) = (
            self.server.folder.joinpath(*parts[:2]),
            parts[2:] or ["", "main"],
        )
        self.server.log.append((self.command, action, "/".join(rest), self.headers["Range"]))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        if self.server.hang_ups:
            self.server.hang_ups -= 1
            self.close_connection = True
            return None
        if not root.is_dir():
            return self.refuse(404, "RepoNotFound")
        if root.name == "gated" and self.headers["Authorization"] != "Bearer hf_secret":
            return self.refuse(401, "GatedRepo")
        if revision not in ("main", "v1", COMMIT):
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
            return self.json({"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": []})
        headers = {"ETag": f'"{entry(root, path)["oid"]}"', "X-Repo-Commit": COMMIT}
        if self.command == "HEAD":
            return self.answer(200, b"", headers | {"Content-Length": path.stat().st_size})
        if self.headers["Range"] and self.server.store:
            address = f"{self.server.store.url}/{path.relative_to(self.server.folder).as_posix()}"
            return self.answer(302, b"", {"Location": address})
        if not self.headers["Range"]:
            return self.answer(200, path.read_bytes(), headers)
        self.path = "/" + path.relative_to(self.server.folder).as_posix()
        return super().do_GET()

    do_HEAD = do_POST = do_GET

    def refuse(self, status, code):
        self.answer(status, b"", {"X-Error-Code": code, "X-Repo-Commit": COMMIT})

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
        server.log, server.store = [], None  # With a store, ranges are redirected to it.
        server.hang_ups = 0
        yield server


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
