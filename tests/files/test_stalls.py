"""While a server stalls, Ctrl-C comes out, and the program then ends in silence."""

import contextlib
import json
import signal
import subprocess
import sys
import threading

import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxdata import checkpoints
from tests import fake_hub
from tests.helpers import CPU_ONLY, write_raw
from tests.servers import Handler, serving

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")

PROGRAM = """
import json, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
import jaxdata
from jaxdata import checkpoints, tokens
from jaxdata._util import threads
threads._EXIT_SECONDS = 1000  # So that a thread which is waited for fails the test.
url, out = sys.argv[1:3]
s3 = {"storage_options": {"anon": True, "endpoint_url": url}}
gcs = {"storage_options": {"token": "anon", "project": "none", "endpoint_url": url}}
def stall():
    print("ready", flush=True)
    input()
def rows(path):
    found = tokens.blocks(tokens.load(path), 8)
    stall()
    return found
def lazy(path):
    found = checkpoints.read(path)
    stall()
    return found
for case in json.loads(sys.argv[3]):
    try:
        eval(compile(case, "case", "eval"))  # From a string, Python would exit by the signal.
    except KeyboardInterrupt:
        print("interrupted", flush=True)
"""

CASES = {
    "rows": "rows(url + '/a/m/a.bin')[5]",
    "a loader": "next(iter(jaxdata.loader(rows(url + '/a/m/a.bin'), 4, prefetch_bytes=1 << 20)))",
    "a listing": "stall(), tokens.load(url + '/a/m/*.bin')",
    "s3": "stall(), tokens.load(['s3://bucket/a.bin', 's3://bucket/b.bin'], **s3)",
    "gcs": "stall(), tokens.load(['gs://bucket/a.bin', 'gs://bucket/b.bin'], **gcs)",
    "converting": "checkpoints.write(lazy(url + '/a/m/model.safetensors'), out)",
    "checksums": "checkpoints.write(lazy(url + '/model.pt'), out)",
    "tensorstore": "lazy(url + '/orbax')['w']",
    "tensorstore in threads": "checkpoints.write(lazy(url + '/orbax'), out)",
    "hf://": "rows('hf://a/m/a.bin')[5]",
    "a download": "stall(), checkpoints.read('a/m')",
    "a 429": "stall(), tokens.load('hf://a/limited/a.bin')",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    arrays = {"w": np.ones(4, np.float32)}
    checkpoints.write(arrays, folder / "a/m/model.safetensors")
    checkpoints.write(arrays, folder / "model.pt")
    write_raw(folder / "a/m/a.bin", np.ones(9999))
    ocp.PyTreeCheckpointer().save(folder / "orbax", arrays)
    return folder


def interrupt(folder, tmp_path, cases):
    is_stalling, has_stalled, is_over = threading.Event(), threading.Event(), threading.Event()

    def stall(*_):
        if is_stalling.is_set():
            has_stalled.set()
            is_over.wait()

    class Stalling(Handler):
        def do_GET(self):
            stall()
            super().do_GET()

        do_HEAD = do_GET

    def limit(action):
        if case == "a 429":
            has_stalled.set()
            return {"Retry-After": "29"}
        return stall() if action == "resolve" else None

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving(folder, handler=Stalling))
        hub = stack.enter_context(fake_hub.serving_hub(folder))
        hub.limit = limit
        program = json.dumps([CASES[case] for case in cases])
        process = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, server.url, tmp_path / "out", program],
            env=CPU_ONLY
            | fake_hub.environment(hub, tmp_path)
            | {"AWS_EC2_METADATA_DISABLED": "true"},
            text=True,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        stack.callback(is_over.set)
        for case in cases:
            guard = threading.Timer(40, process.kill)  # Before any client's own time limit.
            guard.start()
            stack.callback(guard.cancel)
            is_stalling.clear()
            assert process.stdout.readline() == "ready\n", (case, process.stderr.read())
            has_stalled.clear()
            is_stalling.set()
            print(file=process.stdin, flush=True)
            assert has_stalled.wait(30), case
            threading.Event().wait(0.2)  # Room for the other threads to reach their waits.
            is_stalling.clear()
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "interrupted\n", (case, process.stderr.read())
            guard.cancel()
        assert (process.wait(25), process.stderr.read()) == (0, "")


@pytest.mark.slow
def test_every_kind_of_wait_in_one_program(folder, tmp_path):
    interrupt(folder, tmp_path, list(CASES))


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_the_exit_right_after_each(folder, tmp_path, case):
    interrupt(folder, tmp_path, [case])
