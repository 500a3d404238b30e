import re
import signal
import subprocess
from itertools import takewhile

import numpy as np
import pytest

from tests.helpers import CPU_ONLY, DATA, JAXDATA
from tests.hosts import launch


def demo(folder):
    return [
        *JAXDATA,
        "demo",
        "--output",
        folder,
        "--steps",
        "90",
        "--save-every",
        "15",
        "--length",
        "32",
    ]


def losses(output):
    return re.findall(r"^ +(\d+) +(\d\.\d+) +(\d\.\d+) +[\d,]+ +[\d.]+%$", output, re.MULTILINE)


@pytest.mark.long
def test_the_loss_falls_and_a_killed_run_ends_on_the_same_loss(tmp_path):
    def run(folder):
        result = subprocess.run(demo(folder), capture_output=True, text=True, env=CPU_ONLY)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    alone = run(tmp_path / "alone")
    assert "4 CPU devices" in alone
    first, *_, last = losses(alone)
    assert float(last[1]) < float(first[1]) - 1
    assert float(last[2]) < float(first[2]) - 0.5

    with subprocess.Popen(
        demo(tmp_path / "killed"), stdout=subprocess.PIPE, env=CPU_ONLY
    ) as victim:
        next(line for line in victim.stdout if line.split()[0] == b"45")
        victim.kill()
    assert victim.returncode == -signal.SIGKILL
    resumed = run(tmp_path / "killed")
    assert "Continuing from step" in resumed
    assert losses(resumed) == losses(alone)

    with launch.started(2, demo(tmp_path / "two hosts")) as hosts:
        output = list(takewhile(lambda line: line.split()[0] != "45", hosts[0].stdout))
    assert "4 CPU devices of 2 hosts" in "".join(output)
    on_one_host = run(tmp_path / "two hosts")
    assert re.search("Continuing from step (30|45)", on_one_host)
    # Two hosts add up the gradients in another order.
    np.testing.assert_allclose(
        np.float64(losses(on_one_host)), np.float64(losses(alone)), atol=2e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--output $0/$JAX_PROCESS_ID", "Host 1 does not see the folder"),
        ("--output $0 --steps 1$JAX_PROCESS_ID", "Host 1 would train another way: the --steps"),
    ],
)
@pytest.mark.slow
def test_hosts_that_would_hang_are_told_why(tmp_path, options, message):
    with launch.started(
        2, ["bash", "-c", f'exec "$@" demo {options}', tmp_path, *JAXDATA]
    ) as hosts:
        for host in hosts:
            assert f"error: {message}" in host.communicate(timeout=120)[0]
            assert host.returncode == 1


@pytest.mark.filterwarnings("ignore:Following NumPy automatic rank promotion")
@pytest.mark.slow
def test_users_files_continue_only_on_the_same_data(command, tmp_path):
    options = ["--output", tmp_path, "--data", DATA / "tokens/small.ds", "--batch-size", 8]
    status, output, _ = command("demo", *options, "--length", 4, "--steps", 1)
    assert status == 0
    assert output.startswith("222 tokens")
    status, _, errors = command("demo", *options, "--length", 5)
    assert status == 1
    assert re.search("give a new --output.*started with --length 4", errors)
    for path in (tmp_path / "checkpoints/1/model").rglob("d/*"):
        path.write_bytes(b"cut")
    # In a process of its own, because Orbax leaves reads running when one of them fails.
    arguments = [*JAXDATA, "demo", *map(str, options), "--length", "4"]
    result = subprocess.run(arguments, capture_output=True, text=True, env=CPU_ONLY)
    assert result.returncode == 1
    assert "checkpoints/1 is damaged" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--length", 500], "one row of length 500 needs 501"),
        (["--length", 4, "--batch-size", 3], "does not divide among the 8 shards"),
        (["--length", 4, "--vocab-size", 100], "holds the id 50,256"),
    ],
)
def test_bad_options(command, tmp_path, options, message):
    data = DATA / "tokens/small.ds"
    status, _, errors = command("demo", "--output", tmp_path, "--data", data, *options)
    assert status == 1
    assert message in errors
