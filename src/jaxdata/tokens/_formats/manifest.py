"""The manifest of a corpus that `tokenize` wrote. Each machine's part has one of its own."""

import dataclasses
import json
import os
import re
from typing import Annotated, Any, NotRequired, TypeAlias, TypedDict

import msgspec

from jaxdata._files.access import DEFAULT_ACCESS, Access, is_url
from jaxdata._files.decoding import read_json
from jaxdata._files.file import File, refuse_lfs_pointer
from jaxdata._files.find import find_file, find_sidecar
from jaxdata._files.paths import list_folder
from jaxdata._util import limits
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.parsing import Damaged, check_version, expect, parsing, validated
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError
from jaxdata.tokens._formats.datatrove import loss_mask
from jaxdata.tokens._formats.shard import LARGEST_ID, Kind, Shard, damaged

FORMAT, VERSION = "jaxdata-corpus", 1
_PREFIX = r"(?P<prefix>tokens(?:-[0-9]{5}-of-(?P<parts>[0-9]{5}))?)"
MANIFEST_NAME = re.compile(_PREFIX + r"\.manifest\.json")
SHARD_NAME = re.compile(_PREFIX + r"-[0-9]{5,}\.(?:bin|idx|loss)")


_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class StoredFile(TypedDict):
    bytes: _Count
    sha256: str


class _TokenizerNote(TypedDict):
    name: str
    fingerprint: str
    """Covers everything that affects the ids, the chat template included."""
    vocabulary: NotRequired[str]
    """Covers only the map from tokens to ids. Older manifests lack it."""


class _ReadNote(TypedDict):
    position: tuple[_Count, _Count, _Count]
    """The position of the last record that was written or skipped."""
    checksum: str
    """A checksum of the input files before the one that holds that record."""


@dataclasses.dataclass
class StoredShard:
    name: str
    """The name of the shard's files, without a suffix."""
    documents: _Count
    tokens: _Count
    targets: _Count
    files: dict[str, StoredFile]
    """The size and hash of each file, by its suffix."""


@dataclasses.dataclass
class Manifest:
    kind: Kind
    eos_id: _Count
    dtype: str
    tokenizer: _TokenizerNote
    input: str
    options: dict[str, Any]
    part: _Count
    parts: _Count
    finished: bool = False
    skipped: dict[str, _Count] = dataclasses.field(default_factory=dict)
    read: _ReadNote | None = None
    shards: list[StoredShard] = dataclasses.field(default_factory=list)

    @property
    def prefix(self) -> str:
        return "tokens" if self.parts == 1 else f"tokens-{self.part:05}-of-{self.parts:05}"

    @property
    def file_name(self) -> str:
        return f"{self.prefix}.manifest.json"

    def difference(self, other: "Manifest") -> str | None:
        """The first setting in which two manifests differ, or None if they are of one corpus."""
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


_ListedShard: TypeAlias = tuple[Manifest, StoredShard, dict[str, File]]


def read_manifest(file: File) -> Manifest:
    with parsing(file.path, "a corpus manifest"):
        content = read_json(file, dict[str, Any])
        expect(content.get("format") == FORMAT, f"its format is {content.get('format')!r}")
        check_version(file.path, content.get("version"), VERSION)
        for key in dataclasses.fields(Manifest):  # Their defaults are only for a new corpus.
            expect(key.name in content, f"it has no {key.name}")
        manifest = validated(content, Manifest)
        _check(manifest, file.name)
    return manifest


def _check(manifest: Manifest, file_name: str) -> None:
    if not manifest.part < manifest.parts <= limits.MOST_PARTS:
        raise Damaged(f"it is part {manifest.part:,} of {manifest.parts:,}")
    expect(manifest.file_name == file_name, f"it was written as {manifest.file_name}")
    expect(manifest.eos_id <= LARGEST_ID, "its end-of-text id is not valid")
    suffixes = {"bin", "idx"} if manifest.kind == "documents" else {"bin", "idx", "loss"}
    for number, shard in enumerate(manifest.shards):
        is_sound = shard.name == f"{manifest.prefix}-{number:05}" and shard.files.keys() == suffixes
        expect(is_sound, f"shard {number} is not listed properly")


def read_manifests(paths: list[str], access: Access = DEFAULT_ACCESS) -> list[Manifest]:
    """Reads every manifest among `paths`, which are the files of one folder."""
    files = [
        find_file(path, access) for path in paths if MANIFEST_NAME.fullmatch(os.path.basename(path))
    ]
    return [read_manifest(file) for file in files if file]


def stored_files(
    folder: str, shard: StoredShard, access: Access = DEFAULT_ACCESS
) -> dict[str, File]:
    """A shard's files by suffix. Checks that each exists and has the right size."""
    files = {}
    for suffix, expected in shard.files.items():
        path = os.path.join(folder, f"{shard.name}.{suffix}")
        if (file := find_file(path, access)) is None:
            raise DataError(f"{path} is missing, though its manifest lists it. Copy it again.")
        if file.size != expected["bytes"]:
            refuse_lfs_pointer(file)
            raise damaged(
                file, f"it has {file.size:,} bytes, not the manifest's {expected['bytes']:,}"
            )
        files[suffix] = file
    return files


def listed_files(folder: str, access: Access) -> list[File] | None:
    """The token files of the corpus in `folder`, in order; None if it holds no such corpus."""
    if not (manifests := read_manifests(list_folder(folder, access), access)):
        return None
    return [files["bin"] for _, _, files in _whole_corpus(folder, manifests, access)]


def with_manifests(shards: list[Shard], access: Access) -> list[Shard]:
    """Checks shards against any manifest beside them, and adds their masks, kind and tokenizer."""
    folders = {os.path.dirname(shard.name) for shard in shards if _named_as_ours(shard)}
    listed: dict[str, _ListedShard] = {}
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
        shard,
        columns=columns,
        kind=manifest.kind,
        eos_id=manifest.eos_id,
        checksum=checksum,
        tokenizer=manifest.tokenizer,
    )


def _unlisted(shard: Shard) -> Shard:
    mask = shard.name.removesuffix(".bin") + ".loss"
    if shard.format == "megatron" and find_sidecar(shard.files[0], mask):
        raise DataError(
            f"{shard.name} has a loss mask beside it, but no manifest there lists it, so its "
            "prompts would be trained on. Copy the whole folder, and keep the files' names."
        )
    return shard


def _whole_corpus(folder: str, manifests: list[Manifest], access: Access) -> list[_ListedShard]:
    first = manifests[0]
    for manifest in manifests:
        if difference := first.difference(manifest):
            raise DataError(
                f"{folder} mixes two corpora: {first.file_name} and {manifest.file_name} differ "
                f"in their {difference}. Tokenize all parts alike, into a folder of their own."
                + " If the input was only fixed, run each part again."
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
