"""`jaxdata demo`."""

import contextlib
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from jaxdata.cli.options import Dtype, EosId
from jaxdata.cli.output import console, printable, progress_bar
from jaxdata.errors import DataError

if TYPE_CHECKING:
    from jaxdata._demo.training import Report

_CPU_DEVICES = 4
_LARGEST_GUESSED_VOCABULARY = 1 << 20
_HEADER = "  step  train loss  held-out loss   tokens/s  data wait"


def demo(
    output: Annotated[
        str,
        typer.Option(
            help="A local or gs:// folder for checkpoints. If it holds a run, that run is resumed."
        ),
    ] = "jaxdata-demo",
    data: Annotated[
        list[str] | None,
        typer.Option(
            help="A token file, a folder or a glob to train on; repeat the flag for several. "
            "Without it, the demo trains on the text of Python's language reference."
        ),
    ] = None,
    dtype: Dtype = None,
    eos_id: EosId = None,
    vocab_size: Annotated[
        int | None,
        typer.Option(
            min=1, help="The size of the vocabulary; by default, the largest id plus one."
        ),
    ] = None,
    steps: Annotated[
        int, typer.Option(min=1, help="Train until this step, counting those of a resumed run.")
    ] = 300,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The rows in a batch, over all devices. The default is 16, rounded up to a "
            "multiple of the number of devices.",
        ),
    ] = None,
    length: Annotated[int, typer.Option(min=1, help="The number of tokens in each row.")] = 64,
    save_every: Annotated[
        int,
        typer.Option(min=1, help="Save a checkpoint and print the losses after this many steps."),
    ] = 50,
    shuffle_block: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Shuffle blocks of this many consecutive rows, which takes fewer requests to a "
            "bucket. Make a block about 1 MB: 256 rows at --length 2048.",
        ),
    ] = None,
    seed: Annotated[
        int,
        typer.Option(
            min=0, max=2**31 - 1, help="The seed for the initial weights and the shuffle."
        ),
    ] = 0,
) -> None:
    """Train a small decoder on all devices, with checkpoints that it can resume from.

    Run it again with the same options to continue from the last checkpoint.

    \b
    Examples:
      jaxdata demo
      jaxdata demo --data "data/train.*.bin" --eos-id 50256 --output runs/mine
    """
    import jax

    from jaxdata import tokens
    from jaxdata._demo.data import EOS_ID, write_builtin_tokens
    from jaxdata._demo.hosts import check_same_run, join_hosts
    from jaxdata._demo.training import TrainingRun, run_folder

    logging.getLogger("absl").setLevel(logging.ERROR)
    if jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):  # JAX was started by a program that calls us.
            jax.config.update("jax_num_cpu_devices", _CPU_DEVICES)

    join_hosts()
    folder = run_folder(output)

    if data:
        corpus = tokens.load(data, dtype=dtype, eos_id=eos_id)
    else:
        corpus = tokens.load(write_builtin_tokens(folder), eos_id=EOS_ID)
    rows = tokens.blocks(corpus, length, segments=True)
    largest = tokens.id_range(corpus)["max"]
    if largest >= (vocab_size or _LARGEST_GUESSED_VOCABULARY):
        raise DataError(
            f"{corpus.name} holds the id {largest:,}. Check --dtype, or give a --vocab-size "
            "above that."
        )
    devices = jax.device_count()
    batch_size = batch_size or -(-16 // devices) * devices
    vocab_size = vocab_size or largest + 1
    check_same_run(folder, {"--steps": steps, "--save-every": save_every, "vocabulary": vocab_size})
    run = TrainingRun(
        rows,
        folder,
        vocab_size=vocab_size,
        batch_size=batch_size,
        seed=seed,
        shuffle_block=shuffle_block,
    )

    out = console()
    out.quiet = jax.process_index() > 0
    hosts = f" of {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    out.print(
        f"{corpus.num_tokens:,} tokens in batches of {batch_size} x {length}, on {devices} "
        f"{jax.default_backend().upper()} devices{hosts}."
    )
    if run.step:
        out.print(printable(f"Continuing from step {run.step} in {output}."))
    out.print("\n".join([_HEADER, *map(_line, run.history)]))
    with progress_bar("Training", out) as progress:
        for report in run.train(steps, save_every):
            progress(run.step, steps)
            if report:
                out.print(_line(report))
    out.print(printable(f"Saved step {run.step} in {output}. With a larger --steps, it trains on."))


def _line(report: "Report") -> str:
    return (
        f"{report.step:>6}{report.train_loss:>12.4f}{report.held_out_loss:>15.4f}"
        f"{report.tokens_per_second:>11,.0f}{report.data_wait:>11.1%}"
    )
