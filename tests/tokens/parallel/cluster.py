"""One process of a Dask cluster that stays on loopback. Its first argument says which."""

import asyncio
import os
import signal
import sys

import distributed
import distributed.utils

LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


async def serve(make, *arguments, **options):
    async with make(*arguments, **LOOPBACK, **options) as node:
        print(node.address, flush=True)
        await node.finished()


def drive(address, data, folder, tokenizer, worker):
    """Kills a worker after a quarter of the input, and then itself after three quarters."""
    from jaxdata import tokens

    victims = [os.getpid(), int(worker)]

    def kill(done, total):
        if done > total * (0.25 if victims[1:] else 0.75):
            os.kill(victims.pop(), signal.SIGKILL)

    with distributed.Client(address) as client:
        executor = client.get_executor()
        tokens.tokenize(
            data, folder, tokenizer, shard_tokens=2000, executor=executor, progress=kill
        )


if __name__ == "__main__":
    # To learn its own address, `distributed` would aim a socket at a public one.
    assert callable(distributed.utils._get_ip)
    distributed.utils._get_ip = lambda *_, **__: "127.0.0.1"
    role, *arguments = sys.argv[1:]
    if role == "scheduler":
        asyncio.run(serve(distributed.Scheduler, port=0))
    elif role == "worker":
        asyncio.run(serve(distributed.Worker, *arguments, nthreads=2))
    else:
        from jaxdata.cli import main
        from jaxdata.tokens._tokenize import batches

        batches.CHARACTERS = 3000
        drive(*arguments) if role == "driver" else main(arguments)
