"""Trains the decoder on all devices, and checkpoints model, optimizer and loader together."""

import dataclasses
import os
import time
from collections.abc import Iterator
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdata
from jaxdata import DataError, Source, tokens
from jaxdata._util.parsing import parsing, validated
from jaxdata.models import Decoder, DecoderConfig

_WARMUP_STEPS = 20
_PEAK_RATE = 1e-2
_HELD_OUT_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Report:
    """One printed line. Its training figures are means over the steps since the last one."""

    step: int
    train_loss: float
    held_out_loss: float
    tokens_per_second: float
    data_wait: float
    """The share of training time in which the loop waited for a batch."""


class Trainer:
    """The model and its optimizer, as pure functions of one state tree."""

    def __init__(self, config: DecoderConfig) -> None:
        self._config = config
        self._graph = nnx.graphdef(nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0))))
        self._optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(_learning_rate))

    def initial_state(self, seed: int) -> dict[str, Any]:
        weights = nnx.state(Decoder(self._config, rngs=nnx.Rngs(seed)))
        return {"model": weights, "optimizer": self._optimizer.init(weights)}

    def loss(self, weights: nnx.State, batch: dict[str, Any], reduce: str = "mean") -> jax.Array:
        model = nnx.merge(self._graph, weights)
        logits = model(batch["input_ids"], batch["segment_ids"], batch["positions"])
        return tokens.cross_entropy(
            logits, batch["target_ids"], batch["target_weights"], reduce=reduce
        )

    def step(self, state: dict[str, Any], batch: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        loss, gradients = jax.value_and_grad(self.loss)(state["model"], batch)
        updates, optimizer = self._optimizer.update(gradients, state["optimizer"], state["model"])
        return {"model": optax.apply_updates(state["model"], updates), "optimizer": optimizer}, loss

    def totals(self, weights: nnx.State, batch: dict[str, Any]) -> jax.Array:
        """The summed loss and weight. Rows that pad the last batch have a weight of zero."""
        return jnp.stack([self.loss(weights, batch, "sum"), batch["target_weights"].sum()])


def _learning_rate(step: Any) -> jax.Array:
    """Does not depend on the length of the run, so that a finished run can be taken further."""
    progress = (step + 1).astype(jnp.float32) / _WARMUP_STEPS
    return _PEAK_RATE * jnp.minimum(progress, jax.lax.rsqrt(progress))


def run_folder(output: str) -> epath.Path:
    """A local folder or a `gs://` one, which are what Orbax can write to."""
    if output.startswith("gs://"):
        return epath.Path(output)
    if "://" in output or os.path.isfile(output):
        raise DataError(f"{output} cannot hold checkpoints. Give a local or a gs:// folder.")
    return epath.Path(os.path.abspath(os.path.expanduser(output)))


class _SavedRun(TypedDict):
    vocab_size: int
    options: dict[str, Any]
    history: list[Report]


class TrainingRun:
    """A training run in a folder. It starts from the folder's latest checkpoint, if any."""

    def __init__(
        self,
        rows: Source,
        folder: epath.Path,
        *,
        vocab_size: int,
        batch_size: int,
        seed: int,
        shuffle_block: int | None = None,
    ) -> None:
        if len(rows) < 2:
            raise DataError("The data makes one row, and a run needs two. Use a shorter --length.")
        mesh = Mesh(np.array(jax.devices()), "data")
        by_row, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
        train, held_out = jaxdata.split(rows, min(_HELD_OUT_ROWS, max(len(rows) // 10, 1)))
        self._batches = iter(
            jaxdata.loader(
                train,
                batch_size,
                seed=seed,
                epochs=None,
                sharding=by_row,
                shuffle_block=shuffle_block,
            )
        )
        self._held_out = jaxdata.loader(held_out, batch_size, sharding=by_row)

        trainer = Trainer(DecoderConfig(vocab_size=vocab_size))
        self._train_step = jax.jit(trainer.step, donate_argnums=0, out_shardings=everywhere)
        self._totals = jax.jit(trainer.totals, out_shardings=everywhere)
        initialize = jax.jit(lambda: trainer.initial_state(seed), out_shardings=everywhere)

        self._folder = folder
        self._vocab_size = vocab_size
        self._options = {"--length": len(rows[0]["input_ids"]), "--seed": seed}
        self._batches.start_prefetch()  # Compares the hosts, before any collective can hang.
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder / "checkpoints", options=options)
        self.step = self._manager.latest_step() or 0
        self.history: list[Report] = []
        self._state = self._restore(initialize.eval_shape()) if self.step else initialize()

    def train(self, steps: int, report_every: int) -> Iterator[Report | None]:
        """Trains until `steps`. Yields None after each step, and a report after each checkpoint."""
        try:
            while self.step < steps:
                count = min(report_every - self.step % report_every, steps - self.step)
                losses, trained, waited = [], 0, 0.0
                began = time.perf_counter()
                for _ in range(count):
                    asked = time.perf_counter()
                    batch = next(self._batches)
                    waited += time.perf_counter() - asked
                    self._state, loss = self._train_step(self._state, batch)
                    # `float` waits for the step, so that its time is not counted as data wait.
                    losses.append(self._finite(float(loss)))
                    trained += batch["input_ids"].size
                    self.step += 1
                    yield None
                seconds = time.perf_counter() - began
                report = Report(
                    self.step,
                    float(np.mean(losses)),
                    self._evaluate(),
                    trained / seconds,
                    waited / seconds,
                )
                self.history.append(report)
                self._save()
                yield report
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise DataError(
                "A step does not fit in memory. Use a smaller --length or --batch-size."
            ) from error
        finally:
            self._manager.close()
            self._batches.close()

    def _evaluate(self) -> float:
        totals = [np.asarray(self._totals(self._state["model"], batch)) for batch in self._held_out]
        loss, weight = np.sum(totals, axis=0)
        return self._finite(float(loss / max(weight, 1)))

    def _finite(self, loss: float) -> float:
        if not np.isfinite(loss):
            raise DataError(
                f"The loss is {loss} after step {self.step}. The data probably holds an id of "
                f"{self._vocab_size:,} or more: give its real --vocab-size, in a new folder."
            )
        return loss

    def _save(self) -> None:
        history = [dataclasses.asdict(report) for report in self.history]
        self._manager.save(
            self.step,
            args=ocp.args.Composite(
                model=ocp.args.StandardSave(self._state["model"]),
                optimizer=ocp.args.StandardSave(self._state["optimizer"]),
                data=ocp.args.JsonSave(self._batches.get_state()),
                run=ocp.args.JsonSave(
                    {"vocab_size": self._vocab_size, "options": self._options, "history": history}
                ),
            ),
        )

    def _restore(self, abstract: dict[str, Any]) -> dict[str, Any]:
        small = self._read(data=ocp.args.JsonRestore(), run=ocp.args.JsonRestore())
        with parsing(str(self._manager.directory / str(self.step)), "a checkpoint of the demo"):
            run = validated(small["run"], _SavedRun)
        try:
            for flag, value in run["options"].items():
                if value != self._options.get(flag):
                    raise DataError(f"It was started with {flag} {value}. Or give that again.")
            self._batches.set_state(small["data"])
            if run["vocab_size"] != self._vocab_size:
                raise DataError(f"It has a vocabulary of {run['vocab_size']:,}.")
        except DataError as error:
            raise DataError(
                f"The run in {self._folder} cannot be continued; give a new --output to start "
                f"another. {error}"
            ) from error
        self.history = run["history"]
        return self._read(**{key: ocp.args.StandardRestore(tree) for key, tree in abstract.items()})

    def _read(self, **items: Any) -> dict[str, Any]:
        try:
            return dict(self._manager.restore(self.step, args=ocp.args.Composite(**items)).items())
        except Exception as error:  # Orbax raises plain exceptions for a damaged file.
            raise DataError(
                f"{self._manager.directory / str(self.step)} is damaged or is not the demo's: "
                f"{str(error)[:200]!r}. Move it away to continue from the checkpoint before it."
            ) from error
