"""The manifest of a corpus that `tokenize` wrote. Each machine's part has one of its own."""

import dataclasses
import json
import os
import re
from typing import Any, TypeAlias, get_args

from jaxdata.errors import DataError
from jaxdata.storage import limits
from jaxdata.storage.access import DEFAULT_ACCESS, Access, is_url
from jaxdata.storage.files import File, find_file
from jaxdata.storage.fingerprint import fingerprint
from jaxdata.storage.paths import list_folder
from jaxdata.storage.threads import map_waiting
from jaxdata.tokens._formats.datatrove import loss_mask
from jaxdata.tokens._shard import LARGEST_ID, Kind, Shard, cut

FORMAT, VERSION = "jaxdata-corpus", 1
_PREFIX = r"(?P<prefix>tokens(?:-[0-9]{5}-of-(?P<parts>[0-9]{5}))?)"
MANIFEST_NAME = re.compile(_PREFIX + r"\.manifest\.json")
SHARD_NAME = re.compile(_PREFIX + r"-[0-9]{5,}\.(?:bin|idx|loss)")


@dataclasses.dataclass
class StoredShard:
    name: str
    """Without a suffix."""
    documents: int
    tokens: int
    targets: int
    files: dict[str, dict[str, Any]]
    """By suffix: `bytes` and `sha256`."""


@dataclasses.dataclass
class Manifest:
    kind: Kind
    eos_id: int
    dtype: str
    tokenizer: dict[str, Any]
    """`name`, and a `fingerprint` of all that decides the ids."""
    input: str
    options: dict[str, Any]
    part: int
    parts: int
    finished: bool = False
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    read: dict[str, Any] | None = None
    """The `position` of the last record that was dealt with, and a `checksum` of earlier files."""
    shards: list[StoredShard] = dataclasses.field(default_factory=list)

    @property
    def prefix(self) -> str:
        return "tokens" if self.parts == 1 else f"tokens-{self.part:05}-of-{self.parts:05}"

    @property
    def file_name(self) -> str:
        return f"{self.prefix}.manifest.json"

    def difference(self, other: "Manifest") -> str | None:
        """What keeps the two from being one corpus, if anything."""
        ours, theirs = self._recipe(), other._recipe()
        return next((key for key in ours | theirs if ours.get(key) != theirs.get(key)), None)

    def _recipe(self) -> dict[str, Any]:
        return {
            "number of parts": self.parts,
            "input": self.input,
            **{f"{name} option": value for name, value in self.options.items()},
            "end-of-text id": self.eos_id,
            "tokenizer or chat template": self.tokenizer["fingerprint"],
        }

    def to_bytes(self) -> bytes:
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        return json.dumps(content, indent=1).encode() + b"\n"


_Entry: TypeAlias = tuple[Manifest, StoredShard, dict[str, File]]


def read_manifest(file: File) -> Manifest:
    file.head(0)
    try:
        content = limits.read_json(file)
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] == VERSION:
            return _parsed(content, file.name)
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise cut(file, f"it is no corpus manifest ({type(error).__name__}: {error})") from error
    raise DataError(
        f"{file.path} has format version {content['version']!r}, and this jaxdata reads "
        f"{VERSION}. Upgrade jaxdata."
    )


def _parsed(content: dict[str, Any], file_name: str) -> Manifest:
    manifest = Manifest(**{key.name: content[key.name] for key in dataclasses.fields(Manifest)})
    manifest.shards = [StoredShard(**shard) for shard in content["shards"]]
    _check_types(manifest)
    if manifest.file_name != file_name:
        raise ValueError(f"it was written as {manifest.file_name}")
    if manifest.kind not in get_args(Kind) or manifest.eos_id > LARGEST_ID:
        raise ValueError("its kind or end-of-text id is not valid")
    manifest.difference(manifest)  # Touches every key that a comparison needs.
    suffixes = {"bin", "idx"} if manifest.kind == "documents" else {"bin", "idx", "loss"}
    for number, shard in enumerate(manifest.shards):
        whole = {key for key, file in shard.files.items() if file.keys() >= {"bytes", "sha256"}}
        if shard.name != f"{manifest.prefix}-{number:05}" or not whole == suffixes == {
            *shard.files
        }:
            raise ValueError(f"shard {number} is not listed properly")
    return manifest


def _check_types(manifest: Manifest) -> None:
    files = [file for shard in manifest.shards for file in shard.files.values()]
    counts = [manifest.part, manifest.parts, manifest.eos_id, *manifest.skipped.values()]
    counts += [
        n for shard in manifest.shards for n in (shard.documents, shard.tokens, shard.targets)
    ]
    counts += [file["bytes"] for file in files]
    if not all(type(count) is int and 0 <= count < 1 << 63 for count in counts):
        raise ValueError("a count or an id is no whole number")
    if not all(type(text) is str and text.isascii() for text in (file["sha256"] for file in files)):
        raise ValueError("a checksum is no text")
    if not manifest.part < manifest.parts <= limits.MOST_PARTS:
        raise ValueError(f"it is part {manifest.part:,} of {manifest.parts:,}")


def read_manifests(paths: list[str], access: Access = DEFAULT_ACCESS) -> list[Manifest]:
    """Those among the files of a folder."""
    files = [
        find_file(path, access) for path in paths if MANIFEST_NAME.fullmatch(os.path.basename(path))
    ]
    return [read_manifest(file) for file in files if file]


def stored_files(
    folder: str, shard: StoredShard, access: Access = DEFAULT_ACCESS
) -> dict[str, File]:
    """By suffix, once each is seen to be there and of the right size."""
    files = {}
    for suffix, expected in shard.files.items():
        path = os.path.join(folder, f"{shard.name}.{suffix}")
        if (file := find_file(path, access)) is None:
            raise DataError(f"{path} is missing, though its manifest lists it. Copy it again.")
        if file.size != expected["bytes"]:
            file.head(0)
            raise cut(file, f"it has {file.size:,} bytes, not the manifest's {expected['bytes']:,}")
        files[suffix] = file
    return files


def listed_files(folder: str, access: Access) -> list[File] | None:
    """The token files of the corpus in `folder`, in order; None if it holds no such corpus."""
    if not (manifests := read_manifests(list_folder(folder, access), access)):
        return None
    return [files["bin"] for _, _, files in _whole_corpus(folder, manifests, access)]


def with_manifests(shards: list[Shard], access: Access) -> list[Shard]:
    """Checks the shards that a manifest beside them lists, and adds what it says of them."""
    folders = {os.path.dirname(shard.name) for shard in shards if _named_as_ours(shard)}
    listed: dict[str, _Entry] = {}
    for folder in sorted(folders):
        if manifests := read_manifests(list_folder(folder, access), access):
            listed |= {
                entry[2]["bin"].path: entry for entry in _whole_corpus(folder, manifests, access)
            }

    def complete(shard: Shard) -> Shard:
        return _described(shard, *listed[shard.name]) if shard.name in listed else _unlisted(shard)

    return map_waiting(complete, shards, remote=any(is_url(shard.name) for shard in shards))


def _named_as_ours(shard: Shard) -> bool:
    return bool(SHARD_NAME.fullmatch(os.path.basename(shard.name)))


def _described(
    shard: Shard, manifest: Manifest, stored: StoredShard, files: dict[str, File]
) -> Shard:
    columns = dict(shard.columns)
    if "loss" in files:
        columns["loss_mask"] = loss_mask(files["loss"], shard.tokens)  # type: ignore[arg-type]
    checksum = fingerprint({suffix: file["sha256"] for suffix, file in stored.files.items()})
    return dataclasses.replace(
        shard, columns=columns, kind=manifest.kind, eos_id=manifest.eos_id, checksum=checksum
    )


def _unlisted(shard: Shard) -> Shard:
    mask = shard.name.removesuffix(".bin") + ".loss"
    if shard.format == "megatron" and shard.files[0].sidecar(mask):
        raise DataError(
            f"{shard.name} has a loss mask beside it, but no manifest there lists it, so its "
            "prompts would be trained on. Copy the whole folder, and keep the files' names."
        )
    return shard


def _whole_corpus(folder: str, manifests: list[Manifest], access: Access) -> list[_Entry]:
    first = manifests[0]
    for manifest in manifests:
        if difference := first.difference(manifest):
            raise DataError(
                f"{folder} mixes two corpora: {first.file_name} and {manifest.file_name} differ "
                f"in their {difference}. Tokenize all parts alike, into a folder of their own."
                + " If the input was only mended, run each part again."
                * (difference == "input")
            )
    if lacking := sorted(set(range(first.parts)) - {m.part for m in manifests if m.finished}):
        names = ", ".join(f"{part}/{first.parts}" for part in lacking[:10])
        which = f": it lacks --shard {names}{', ...' * (len(lacking) > 10)}" * (first.parts > 1)
        raise DataError(
            f"{folder} is an unfinished corpus{which}. Wait for `jaxdata tokenize`, or run it "
            "again to continue where it stopped."
        )
    stored = [(manifest, shard) for manifest in manifests for shard in manifest.shards]
    entries = map_waiting(
        lambda pair: (*pair, stored_files(folder, pair[1], access)), stored, remote=is_url(folder)
    )
    if not entries:
        raise DataError(f"{folder} holds no tokens: all records were skipped. Check the input.")
    return entries
