"""Starts real `jax.distributed` processes on loopback, with four CPU devices among them."""

import contextlib
import socket
import subprocess

from tests.helpers import CPU_ONLY, ROOT


@contextlib.contextmanager
def started(hosts, command):
    """Yields the processes. Each one's output and errors come merged, as text."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        processes = []
        for host in range(hosts):
            job = {
                "JAX_COORDINATOR_ADDRESS": address,
                "JAX_NUM_PROCESSES": str(hosts),
                "JAX_PROCESS_ID": str(host),
                "JAX_NUM_CPU_DEVICES": str(4 // hosts),
            }
            process = subprocess.Popen(
                list(map(str, command)),
                env=CPU_ONLY | job,
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def run(hosts, command):
    """Each host's output, once all have ended well."""
    with started(hosts, command) as processes:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * hosts, "\n".join(outputs)
    return outputs
