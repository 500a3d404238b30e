"""Joins the other processes of a job, if this one is part of any."""

import glob
import importlib.util
import os
import secrets
from typing import Any

import jax
from etils import epath

from jaxdata._loading.hosts import HostCheck, compare
from jaxdata.errors import DataError

_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_TIMEOUT = 600
_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")


def join_hosts() -> None:
    """Calls `jax.distributed.initialize` where it is needed. On a laptop, that call would fail."""
    if jax.distributed.is_initialized():
        return
    address, count, number = (os.environ.get(name, "") for name in _BY_HAND)
    if count or number:
        if not (address and count.isdecimal() and number.isdecimal() and int(number) < int(count)):
            raise DataError(f"Set all of {', '.join(_BY_HAND)} (counted from 0), or none of them.")
        on_loopback = address.startswith(("127.", "localhost:", "[::1]:"))
        jax.distributed.initialize(
            address,
            int(count),
            int(number),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if on_loopback else None,
        )
    elif _has_tpu() or any(os.environ.get(name, "1") != "1" for name in _LAUNCHERS):
        jax.distributed.initialize()


def _has_tpu() -> bool:
    devices = glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*")
    allowed = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    return bool(devices and allowed and importlib.util.find_spec("libtpu"))


def check_same_run(folder: epath.Path, options: dict[str, Any]) -> None:
    """Raises if the hosts differ in `options` or do not share `folder`; saving would hang."""
    if jax.process_count() == 1:
        return
    check, probe = HostCheck(tuple(range(jax.process_count())), _TIMEOUT), folder / "last_start"
    token = secrets.token_hex(8)
    if jax.process_index() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        probe.write_text(token)
    if len(tokens := check.gather({"token": token})) == 1:  # The hosts have no way to compare.
        return
    token = tokens[0]["token"]
    compare(check.gather(options), "train another way")
    seen = check.gather({"shared": probe.exists() and probe.read_text() == token})
    if apart := sorted(host for host, facts in seen.items() if not facts["shared"]):
        raise DataError(
            f"Host {apart[0]} does not see the folder {folder} of host 0. Give an --output that "
            "all hosts share, such as gs://bucket/run."
        )
