"""The check that all hosts are about to load the same batches.

It goes through the key-value store of `jax.distributed` and not through a collective, which could
neither time out nor run safely beside a training step's own collectives.
"""

import collections
import itertools
import json
import time
from typing import Any

import jax

from jaxdata.errors import DataError, warn

_loaders_made: dict[tuple[int, ...], "itertools.count[int]"] = collections.defaultdict(
    itertools.count
)


class HostCheck:
    """The check for one loader. Hosts match their loaders by the order of making and starting."""

    def __init__(self, hosts: tuple[int, ...], timeout: float) -> None:
        self._hosts = hosts
        self._timeout = timeout
        self._name = f"jaxdata/{hash(hosts)}/{next(_loaders_made[hosts])}"
        self._round = 0

    def gather(self, facts: dict[str, Any]) -> dict[int, dict[str, Any]]:
        """Every host's facts. After a timeout, the next call waits for the same round again."""
        client, folder = _key_value_store(), f"{self._name}/{self._round}/"
        if client is None:
            return {jax.process_index(): facts}
        client.key_value_set(f"{folder}{jax.process_index()}", json.dumps(facts), True)
        deadline, pause = time.monotonic() + self._timeout, 0.002
        while len(entries := client.key_value_dir_get(folder)) < len(self._hosts):
            if time.monotonic() > deadline:
                absent = sorted(set(self._hosts) - {_host(key) for key, _ in entries})
                raise DataError(
                    f"{_hosts(absent)} did not start this loader within {self._timeout:g} s. Every "
                    "host must make and start the same loaders in the same order. If one is only "
                    "slow, raise host_timeout."
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.5)
        self._round += 1
        return {_host(key): json.loads(value) for key, value in entries}


def compare(facts: dict[int, dict[str, Any]], outcome: str = "load other batches") -> None:
    """Raises if the hosts' facts differ. It blames the minority, or in a tie all but the first."""
    hosts = sorted(facts)
    for name in facts[hosts[0]]:
        values = {host: json.dumps(facts[host].get(name)) for host in hosts}
        ((usual, _),) = collections.Counter(values.values()).most_common(1)
        if odd := [host for host in hosts if values[host] != usual]:
            rest = [host for host in hosts if host not in odd]
            raise DataError(
                f"{_hosts(odd)} would {outcome}: the {name} is {values[odd[0]]} on host "
                f"{odd[0]}, but {usual} on {_hosts(rest).lower()}. Give every host the same files, "
                "options and saved state."
            )


def _key_value_store() -> Any:
    """None for a runtime that coordinates its hosts by itself, or if JAX has moved the store."""
    try:
        from jax._src.distributed import global_state

        if (client := global_state.client) is not None:
            _ = client.key_value_set, client.key_value_dir_get
    except (ImportError, AttributeError):
        warn(
            f"The hosts cannot compare their loaders under JAX {jax.__version__}, so make sure "
            "that they have the same files and options. Upgrade jaxdata, or give host_timeout=None."
        )
        return None
    return client


def _host(key: str) -> int:
    return int(key.rpartition("/")[2])


def _hosts(numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:8])) + ", ..." * (len(numbers) > 8)
    return f"Host{'s' * (len(numbers) > 1)} {listed}"
