import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import ROOT
from tests.hosts.launch import run

SMOKE = ["--steps", 6, "--batch-size", 8, "--length", 32, "--step-seconds", 0]
WHERE = ["--name", "mine", "--zone", "here"]
# Logs its arguments. A slice is ready when asked the third time; ssh and scp reach $HOME.
GCLOUD = """
import json, os, shutil, subprocess, sys
arguments, home = sys.argv[1:], os.environ["HOME"]
with open(f"{home}/calls", "a+") as log:
    print(json.dumps(arguments), file=log)
    log.seek(0)
    asked = log.read().count("describe")
if arguments[3] == "describe":
    print(os.environ.get("FINAL_STATE", "ACTIVE") if asked >= 3 else "WAITING_FOR_RESOURCES")
if arguments[3] == "scp":
    shutil.copy(arguments[4], f"{home}/{arguments[5].partition(':')[2]}")
if arguments[3] == "ssh":
    sys.exit(subprocess.call(["bash", "-c", arguments[6].removeprefix("--command=")], cwd=home))
"""


@pytest.mark.slow
def test_the_smoke_program_gives_one_checksum_on_any_hosts():
    outputs = [run(hosts, [sys.executable, "tpu/smoke.py", *SMOKE])[0] for hosts in (1, 2)]
    assert all("batches and resume: ok" in each and "input wait" in each for each in outputs)
    assert "2 hosts, 4 cpu devices" in outputs[1]
    assert len({re.search(r"checksum (\w{8})", output)[1] for output in outputs}) == 1


def test_the_smoke_checksum_sees_swapped_rows():
    spec = importlib.util.spec_from_file_location("smoke", ROOT / "tpu/smoke.py")
    spec.loader.exec_module(smoke := importlib.util.module_from_spec(spec))
    rows = np.arange(6).reshape(2, 3)
    assert smoke.checksum({"x": rows}, np) != smoke.checksum({"x": rows[::-1]}, np)


def executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def slice_(tmp_path):
    """Runs a copy of the script among stand-ins. Returns the result, and gcloud's calls."""
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "tpu", checkout / "tpu")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm a"
    subprocess.run(git, shell=True, cwd=checkout, check=True)
    executable(tmp_path / "bin/gcloud", f"#!{sys.executable}\n{GCLOUD}")
    logger = '#!/bin/sh\necho "$(basename "$0") $*" >>"$HOME/worker"\n'
    shutil.copytree(ROOT / "tpu", tmp_path / "jaxdata/tpu")
    for name in ("bin/sudo", "bin/gcsfuse", "bin/ssh-add", "jaxdata/.venv/bin/python"):
        executable(tmp_path / name, logger)
    (tmp_path / "jaxdata/.venv/bin/activate").touch()
    (tmp_path / "calls").touch()

    def call(*arguments, **variables):
        path = f"{tmp_path}/bin:{os.environ['PATH']}"
        env = {"PATH": path, "HOME": str(tmp_path), "TPU_POLL_SECONDS": "0", **variables}
        command = [checkout / "tpu/slice", *arguments]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        return result, [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]

    return call


def test_create_waits_for_the_slice(slice_):
    result, calls = slice_("create", "--type=v6e-8", "--spot", *WHERE, TPU_PROJECT="ours")
    assert result.returncode == 0
    assert " ".join(calls[0]) == (
        "compute tpus queued-resources create mine --node-id=mine --accelerator-type=v6e-8 "
        "--runtime-version=v2-alpha-tpuv6e --spot --zone=here --project=ours"
    )
    assert [call[3] for call in calls[1:]] == ["describe"] * 3


def test_create_stops_at_a_failed_request(slice_):
    result, _ = slice_(*WHERE, "create", FINAL_STATE="FAILED")
    assert (result.returncode, "mine is FAILED" in result.stderr) == (1, True)


def test_setup_installs_everywhere_and_mounts_read_only(slice_, tmp_path):
    result, calls = slice_(*WHERE, "setup", "--bucket", "gs://tokens")
    assert result.returncode == 0, result.stderr
    assert [(call[3], "--worker=all" in call) for call in calls] == [("scp", True), ("ssh", True)]
    install, mount = (tmp_path / "worker").read_text().splitlines()
    assert install.endswith("--editable .[remote] jax[tpu]")
    assert mount.startswith("gcsfuse -o ro ")
    assert mount.endswith(f" tokens {tmp_path}/data")


def test_setup_installs_gcsfuse_after_apts_lock_and_gives_the_agent_its_key(slice_, tmp_path):
    (tmp_path / "bin/gcsfuse").rename(tmp_path / "gcsfuse")
    sudo = """#!/bin/sh
cd "$HOME" && echo "$*" >>worker
case "$*" in
  tee*) cat >/dev/null ;;
  *update) ! mkdir was_locked 2>/dev/null ;;
  *"install -y gcsfuse") ! mkdir downloads_were_locked 2>/dev/null && mv gcsfuse bin ;;
esac
"""
    executable(tmp_path / "bin/ssh-add", '#!/bin/sh\n[ $# = 1 ] && echo "ssh-add $1" >>~/worker\n')
    executable(tmp_path / "bin/sudo", sudo)
    result, _ = slice_(*WHERE, "setup", "--bucket", "tokens", SSH_AUTH_SOCK="unused")
    assert result.returncode == 0, result.stderr
    log = (tmp_path / "worker").read_text()
    assert log.startswith(f"ssh-add {tmp_path}/.ssh/google_compute_engine")
    assert re.search("update\n(.*update\n.*install -y gcsfuse\n){2}gcsfuse -o ro", log)


def test_a_repeated_setup_waits_for_the_first(slice_, tmp_path):
    pip = "#!/bin/sh\ncd ~; flock --nonblock .jaxdata-setup true || echo locked >worker\n"
    executable(tmp_path / "jaxdata/.venv/bin/python", pip)
    assert slice_(*WHERE, "setup")[0].returncode == 0
    assert (tmp_path / "worker").read_text() == "locked\n"


def test_a_run_that_is_repeated_while_it_starts_runs_once(slice_, tmp_path):
    (tmp_path / "jaxdata/.venv/bin/activate").write_text("sleep 0.2")  # Room for the others.
    job = ["bash", tmp_path / "jaxdata/tpu/job.sh", "run", "one", "sh", "-c", "echo ran >>~/runs"]
    env = os.environ | {"HOME": str(tmp_path)}
    connections = [subprocess.Popen(job, env=env) for _ in range(3)]
    assert [each.wait() for each in connections] == [0, 0, 0]
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_a_run_outlives_its_connection_and_is_not_started_twice(slice_, tmp_path):
    job = ["bash", tmp_path / "jaxdata/tpu/job.sh", "run", "one", "sh", "-c"]
    job.append("echo begun; while [ ! -e ~/go ]; do sleep 0.05; done; echo done")
    options = {"env": os.environ | {"HOME": str(tmp_path)}, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(job, start_new_session=True, **options) as connection:
        assert connection.stdout.readline() == "begun\n"
        os.killpg(connection.pid, signal.SIGKILL)
    refused = slice_(*WHERE, "run", "true")[0]
    (tmp_path / "go").touch()
    assert "still running" in refused.stderr
    assert subprocess.run(job, check=True, **options).stdout == "begun\ndone\n"
    assert slice_(*WHERE, "logs")[0].stdout == "begun\ndone\n"

    endless = [*job[:3], "two", "sh", "-c", "echo begun; sleep 60"]
    with subprocess.Popen(endless, **options) as connection:
        connection.stdout.readline()
        assert slice_(*WHERE, "stop")[0].returncode == 0
    assert connection.returncode == 1


@pytest.mark.parametrize("escapes", [False, True])
def test_stop_kills_a_job_that_catches_sigterm_and_fails_if_it_cannot(slice_, tmp_path, escapes):
    script = "trap '' TERM; echo begun; while [ ! -e ~/go ]; do sleep 0.05; done"
    job = ["bash", tmp_path / "jaxdata/tpu/job.sh", "run", "one", *["setsid"] * escapes]
    options = {"env": os.environ | {"HOME": str(tmp_path)}, "stdout": subprocess.PIPE}
    with subprocess.Popen([*job, "sh", "-c", script], **options) as connection:
        try:
            connection.stdout.readline()
            result = slice_(*WHERE, "stop", TPU_STOP_SECONDS="1")[0]
            assert (result.returncode, "still running" in result.stderr) == (escapes, escapes)
            assert slice_(*WHERE, "run", "true")[0].returncode == escapes
        finally:
            (tmp_path / "go").touch()


def test_run_hands_over_its_arguments_as_text_and_passes_on_the_status(slice_):
    words = ["a b", "it's", "$(echo no)", "*", "", "; exit 3", "--dry-run"]
    result, _ = slice_(*WHERE, "run", "printf", "[%s]", *words)
    assert result.stdout == "".join(f"[{word}]" for word in words)
    assert slice_(*WHERE, "run", "bash", "-c", "exit 7")[0].returncode == 7


@pytest.mark.parametrize("command", [["create"], ["setup"], ["run", "echo", "it's"], ["delete"]])
def test_a_dry_run_prints_what_would_run_and_runs_nothing(slice_, command):
    result, calls = slice_("--dry-run", *WHERE, *command)
    assert (result.returncode, calls) == (0, [])
    printed, ran = shlex.split(result.stdout.splitlines()[-1]), slice_(*WHERE, *command)[1][-1]
    job_id = re.compile(r"\d{8}-\d{6}-\d+")
    assert job_id.sub("", repr(printed)) == job_id.sub("", repr(["gcloud", *ran]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["delete"], "Give --name and --zone"),
        ([*WHERE, "run", "--dry-run", "true"], "Options go before run"),
        ([*WHERE, "create", "--type", "v99"], "Give --runtime"),
        ([*WHERE, "delete", "--dryrun"], "not understood"),
    ],
)
def test_bad_arguments_call_nothing(slice_, arguments, message):
    result, calls = slice_(*arguments)
    assert (result.returncode, calls) == (1, [])
    assert message in result.stderr
