"""Writes docs/reference.md from the code. What it lists is the public interface."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import typer

from jaxdata.cli import app

PAGE = Path(__file__).parents[1] / "docs/reference.md"
INTRODUCTION = """# Reference

Every name, argument and flag here stays in later releases, and all else is private. `help()` and
`--help` explain each argument. A class without arguments is only returned, and not to be built.

Wherever there is `progress`, it is a function of the amount done and the total, or None if that is
not known. A `save` method replaces its file; other writers need `overwrite=True`.
`scripts/reference.py` writes this page.
"""
MODULES = {
    "jaxdata": "loading.md",
    "jaxdata.tokens": "tokens.md",
    "jaxdata.checkpoints": "checkpoints.md",
    "jaxdata.models": "decoder.md",
    "jaxdata.weights": "weights.md",
    "jaxdata.calibration": "calibration.md",
    "jaxdata.pythia": "pythia.md",
}
BUILT_BY_USERS = {"Conventions", "Data", "Decoder", "DecoderConfig", "Layout", "Rules"}
MEMBERS = {
    "Source": "fingerprint read",
    "Loader": "__len__ steps_per_epoch epoch at indices",
    "LoaderIterator": "get_state set_state epoch skipped close",
    "Corpus": "num_tokens eos_id kind fingerprint",
    "PackedBatch": "batch fits pack unpack",
    "Planned": "stats",
    "Zoo": "paths columns runs",
    "Survey": "architectures problems",
    "Symmetry": "sizes fingerprint permute align only save",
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
    "CalibrationSet": "checksum text_checksum recipe save input_ids attention_mask texts parts padding "
    "to_dataset",
    "Entry": "title url data",
    "Metrics": "steps layers nbytes gradient_steps get across to_dataset convert",
    "Evals": "steps table to_dataset",
    "Table": "names steps values records to_csv to_json plot save",
}


def signature(function: object) -> str:
    """Without annotations, or `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def names(module_name: str) -> Iterator[tuple[str, str, str]]:
    """Each name, its signature if it is called, and what it is for."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            continue
        summary = inspect.getdoc(value).split("\n\n")[0] if callable(value) else f"`{value!r}`"
        if not inspect.isclass(value):
            yield name, signature(value) if callable(value) else "", summary
            continue
        yield name, signature(value.__init__) if name in BUILT_BY_USERS else "", summary
        for member in MEMBERS.get(name, "").split():
            method = getattr(value, member, None)
            assert method is not None or re.search(rf"\b{member}\b", inspect.getsource(value))
            yield f"{name}.{member}", signature(method) if inspect.isfunction(method) else "", ""


def commands(group: object = None, path: str = "jaxdata") -> Iterator[tuple[str, list[str], str]]:
    """Each command, its arguments and flags, and what it does."""
    group = group or typer.main.get_command(app)
    words = []
    for each in group.params:
        is_flag = each.param_type_name == "option"
        words += [*each.opts, *each.secondary_opts] if is_flag else [each.name.upper()]
    if words or not hasattr(group, "commands"):
        yield path, words, group.help
    for name, command in sorted(getattr(group, "commands", {}).items()):
        yield from commands(command, f"{path} {name}")


def page() -> str:
    lines = [INTRODUCTION]
    for module, manual in MODULES.items():
        lines += [f"## [`{module}`]({manual})", ""]
        for name, arguments, summary in names(module):
            owner, _, member = name.rpartition(".")
            entry = f"  - `.{member}{arguments}`" if owner else f"- `{name}{arguments}`: "
            lines.append(entry + " ".join(summary.split()))
        lines.append("")
    lines += ["## [Commands](commands.md)", ""]
    lines += [f"- `{' '.join([path, *words])}`: {summary}" for path, words, summary in commands()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
