"""The public interface: what the API pages show, and the tests hold in place."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import typer

from jaxdata.cli import app

MODULES = {
    "jaxdata": "loading.md",
    "jaxdata.tokens": "tokens.md",
    "jaxdata.checkpoints": "checkpoints.md",
    "jaxdata.models": "decoder.md",
    "jaxdata.weights": "weights.md",
    "jaxdata.calibration": "calibration.md",
    "jaxdata.pythia": "dynamics.md",
}
BUILT_BY_USERS = {"Conventions", "Data", "Decoder", "DecoderConfig", "Layout", "Recorder", "Rules"}
MEMBERS = {
    "Source": "fingerprint read",
    "Loader": "__len__ steps_per_epoch epoch at indices",
    "LoaderIterator": "get_state set_state seek epoch skipped close",
    "Corpus": "num_tokens eos_id kind fingerprint tokenizer",
    "PackedBatch": "batch fits pack unpack",
    "Planned": "stats documents",
    "Zoo": "paths columns runs",
    "Survey": "architectures problems",
    "Symmetry": "sizes axes fingerprint permute align only save",
    "Stats": "documents tokens capacity fill split truncated dropped lost_tokens without_targets",
    "Tokenized": "folder kind records tokens targets shards skipped",
    "Checkpoint": "tensors format layout path config key",
    "Rules": "ignore keep to_json save",
    "Trace": "state_dict args kwargs calls nbytes save",
    "Comparison": "ok first hint layers error unpaired",
    "UndecidedError": "rules comparison",
    "Step": "source target transform",
    "Decoder": "config __call__",
    "Tokenizer": "num_tokens token_size granularity mask coordinates fingerprint encode decode "
    "position_embedding save tensor_names padding",
    "CalibrationSet": "checksum text_checksum recipe save input_ids attention_mask texts parts "
    "padding to_dataset",
    "Entry": "title url data",
    "Metrics": "steps layers nbytes gradient_steps get across to_dataset convert kind shapes of "
    "path",
    "Recorder": "record wait",
    "SideBySide": "tables records to_csv to_json plot save",
    "Evals": "steps table to_dataset",
    "Table": "names steps values records to_csv to_json plot save",
}


def signature(function: object) -> str:
    """Without annotations, or `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def public(module_name: str) -> dict[str, Any]:
    module = importlib.import_module(module_name)
    values = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def names(module_name: str) -> Iterator[str]:
    """Each name, with its signature if it is called."""
    for name, value in public(module_name).items():
        if not inspect.isclass(value):
            yield name + (signature(value) if callable(value) else "")
            continue
        yield name + (signature(value.__init__) if name in BUILT_BY_USERS else "")
        for member in MEMBERS.get(name, "").split():
            method = getattr(value, member, None)
            assert method is not None or re.search(rf"\b{member}\b", inspect.getsource(value))
            yield f"{name}.{member}" + (signature(method) if inspect.isfunction(method) else "")


def commands(group: Any = None, path: str = "jaxdata") -> Iterator[tuple[str, Any]]:
    group = group or typer.main.get_command(app)
    if group.params or not hasattr(group, "commands"):
        yield path, group
    for name, command in sorted(getattr(group, "commands", {}).items()):
        yield from commands(command, f"{path} {name}")


def spellings(parameter: Any) -> list[str]:
    """Those of a command's flag, or its argument's name in capitals."""
    is_flag = parameter.param_type_name == "option"
    return [*parameter.opts, *parameter.secondary_opts] if is_flag else [parameter.name.upper()]
