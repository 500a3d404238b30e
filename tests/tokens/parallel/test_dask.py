"""A real Dask cluster on loopback. All that touches Dask runs in `cluster.py`."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxdata import DataError, tokens
from tests.helpers import CPU_ONLY
from tests.tiny_tokenizer import contents, sentences, tiny_tokenizer

NODE = [sys.executable, Path(__file__).with_name("cluster.py")]
QUIET = {"TRANSFORMERS_VERBOSITY": "error"}  # It tells of a missing torch.


@pytest.fixture
def start(tmp_path):
    """Starts a scheduler or a worker, which prints its address when it is ready."""
    environment = CPU_ONLY | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
    with contextlib.ExitStack() as stack:

        def started(*arguments):
            node = subprocess.Popen(
                [*NODE, *arguments], stdout=subprocess.PIPE, text=True, env=environment
            )
            stack.enter_context(node)
            stack.callback(node.kill)
            return node

        yield started


def finished(*arguments, **environment):
    return subprocess.run(
        [*NODE, *arguments],
        capture_output=True,
        text=True,
        env=CPU_ONLY | QUIET | environment,
        timeout=200,
    )


@pytest.mark.long
def test_a_worker_and_then_the_driver_are_killed(tmp_path, start):
    address = start("scheduler").stdout.readline().strip()
    doomed, other = start("worker", address), start("worker", address)
    data, out, model = tmp_path / "chats.jsonl", tmp_path / "out", tmp_path / "model"
    with data.open("w") as stream:
        for text in sentences(np.random.default_rng(3), 1500):
            chat = [{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}]
            print(json.dumps({"messages": chat}), file=stream)
    tiny_tokenizer().save_pretrained(model)
    tokens.tokenize(data, tmp_path / "alone", model, shard_tokens=2000)
    assert all(node.stdout.readline().startswith("tcp://127.0.0.1:") for node in (doomed, other))

    killed = finished("driver", address, data, out, model, str(doomed.pid))
    assert (killed.returncode, doomed.poll()) == (-signal.SIGKILL,) * 2, killed.stderr
    with pytest.raises(DataError, match="unfinished corpus"):
        tokens.load(out)
    kept = {path: path.stat().st_ino for path in sorted(out.glob("*.bin"))[:-1]}

    start("worker", address)
    flags = "--tokenizer", model, "--shard-tokens", "2000", "--dask", address
    continued = finished("command", "tokenize", data, out, *flags)
    # Dask itself may log an error, if a task ends just as it is cancelled.
    assert (continued.returncode, "warning: " in continued.stderr) == (0, False), continued.stderr
    assert contents(out) == contents(tmp_path / "alone")
    assert kept == {path: path.stat().st_ino for path in kept} != {}


@pytest.mark.long
@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{}", "nonsense://127.0.0.1:{}", ""])
def test_an_address_with_no_scheduler(tmp_path, address):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        flags = "--tokenizer", "unused", "--dask", address.format(closed.getsockname()[1])
        impatient = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
        result = finished("command", "tokenize", "a.txt", tmp_path, *flags, **impatient)
    assert result.returncode == 1
    assert result.stderr.startswith("error: No Dask scheduler answers at ")


def test_processes_and_a_cluster_exclude_each_other(command, tmp_path):
    flags = "--tokenizer", "unused", "--processes", 2, "--dask", "tcp://127.0.0.1:1"
    status, _, errors = command("tokenize", "a.txt", tmp_path, *flags)
    assert (status, "Give only one" in errors) == (1, True)
