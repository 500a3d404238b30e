"""Every reader meets damage. For a longer hunt, set MUTATION_TRIALS and MUTATION_SEED."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import os
import shutil
import warnings
import zipfile
from functools import partial
from unittest import mock

import numpy as np
import pytest
from flax import serialization
from PIL import Image

import jaxdata
from jaxdata import calibration, checkpoints, tokens, weights
from jaxdata._files.decoding import parse_json
from jaxdata._files.find import find_file
from jaxdata._tensors import safetensors
from jaxdata._tensors.torch.rewriter import replace_tensors
from jaxdata._text.records.opening import open_records
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.parsing import parsing
from jaxdata.checkpoints._tracing.trace import load_trace
from jaxdata.cli import weights as weights_command
from jaxdata.models._families import decoder_config
from tests.helpers import DATA, Numbers, documents_of, every_row, random_documents, write_megatron
from tests.mutations import assert_only_data_errors, json_mutants, mutants
from tests.sources.files import FILES, PIXELS, encoded
from tests.tiny_tokenizer import tiny_tokenizer
from tests.tokens.trainers import write_litdata, write_litgpt, write_olmo

TRIALS = int(os.environ.get("MUTATION_TRIALS", 64))
SEED = int(os.environ.get("MUTATION_SEED", 0))
STATE = {"z.weight": np.ones((2, 3), np.float32), "b": np.arange(3)}
ROWS = [{"text": f'Row {n}, "é"\nand more.', "number": n} for n in range(6)]
TEXTS = {
    "txt": "".join(f"Line {n} é\n" for n in range(9)),
    "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=1),
    "csv": "text,number\n" + "".join(f'"Row, ""é""\nand more.",{n}\n' for n in range(6)),
}
CONFIGS = {
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16, "layer_norm_epsilon": 1e-5},
    "llama": {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 4,
        "intermediate_size": 16,
        "rope_parameters": {"rope_theta": 1e4},
        "hidden_act": "silu",
    },
}
WINDOWS = {"sliding_window": 4, "use_sliding_window": True, "layer_types": ["sliding_attention"]}
CONFIGS |= {
    family: CONFIGS["llama"] | WINDOWS | {"num_key_value_heads": 2, "max_window_layers": 0}
    for family in ("mistral", "ministral", "qwen2", "qwen3")
}

# Each case writes into a folder, and returns the file to damage and a call that reads everything.


def read_tokens(path, **options):
    corpus = tokens.load(path, **options)
    if corpus.kind == "documents":
        assert sum(map(len, documents_of(corpus))) == corpus.num_tokens
    return list(corpus), corpus.fingerprint


def read_checkpoint(path):
    found = checkpoints.read(path)
    checked = [check() for each in found.tensors.values() for check in each.checks()]
    return dict(found), found.config, checked


def read_tokenizer(path, **options):
    tokenizer = weights.load_tokenizer(path, **options)
    if tokenizer.num_tokens * tokenizer.token_size < 1 << 20:  # It may describe a large model.
        tokenizer.decode(np.zeros(tokenizer.mask.shape, np.float32), restore_dtypes=True)


def stored(name, read, folder, opened=None, **options):
    """A copy of a file in tests/data, with those beside it."""
    shutil.copytree((DATA / name).parent, folder, dirs_exist_ok=True)
    path = folder / os.path.basename(name)
    return path, partial(read, path if opened is None else folder / opened, **options)


def loss_mask(folder):
    path, read = stored("tokens/small.ds.loss", read_tokens, folder, "small.ds")
    path.write_bytes(b"\1" * 222)
    return path, read


def fairseq(folder):
    path = write_megatron(folder / "a", random_documents(0, 6), fairseq=True)
    return folder / "a.idx", partial(read_tokens, path)


def other_trainer(write, name, folder):
    write(folder, random_documents(0, 6))
    return folder / name, partial(read_tokens, folder, eos_id=999)


def saved_records(name, folder):
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(folder)

    def read():
        with contextlib.suppress(jaxdata.DataError):
            opened = open_records(folder)
            list(opened.pick(np.arange(opened.count)))
        list(open_records(folder).read())

    return min(folder.rglob(name)), read


def titled_table(folder):
    (path := folder / "a.csv").write_text("Export of March,\n,\n" + TEXTS["csv"])
    return path, lambda: list(open_records(path).read())


def npy(folder):
    np.save(folder / "a.npy", np.arange(24, dtype=np.uint16).reshape(4, 6))
    return folder / "a.npy", partial(read_tokens, folder / "a.npy")


def alm(compression, folder):
    examples = [{"input_ids": np.arange(5), "target_ids": [1, 2, 3, 4, -100]}] * 2
    pytest.importorskip("joblib").dump(examples, folder / "a.alm", compress=compression)
    return folder / "a.alm", partial(read_tokens, folder / "a.alm")


def deflated(folder):
    source, path = zipfile.ZipFile(DATA / "allamo/list.pt"), folder / "a.pt"
    with source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return path, partial(read_tokens, path)


def legacy(is_module, folder):
    """With no checksum, so that damage reaches the unpickler."""
    torch, path = pytest.importorskip("torch"), folder / "a.pt"
    saved = torch.nn.Linear(1, 1) if is_module else [torch.arange(3), torch.arange(4)]
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    return path, partial(read_checkpoint if is_module else read_tokens, path)


def written(name, folder):
    checkpoints.write(STATE, folder / name)
    return folder / name, partial(read_checkpoint, folder / name)


def shard_index(folder):
    places = {name: f"{number}.safetensors" for number, name in enumerate(STATE)}
    for name, place in places.items():
        checkpoints.write({name: STATE[name]}, folder / place)
    (path := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return path, partial(read_checkpoint, path)


def config(family, folder):
    checkpoints.write(STATE, folder / "model.safetensors")
    content = {"model_type": family, "vocab_size": 32, **CONFIGS[family]}
    (folder / "config.json").write_text(json.dumps(content))
    # What `models.abstract` does, less the tracing, which would take most of the time.
    return folder / "config.json", lambda: decoder_config(checkpoints.read(folder).config, "a")


def distributed(pattern, form, folder):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings(action="ignore"):
        dcp = pytest.importorskip("torch.distributed.checkpoint")
        if form == "huggingface":
            writer = dcp.HuggingFaceStorageWriter(folder, save_distributed=True)
        else:
            formats = dcp.filesystem.SerializationFormat
            writer = dcp.FileSystemWriter(folder, serialization_format=formats(form))
        state, together = {"model": {"w": torch.ones(2, 3)}}, pattern != "__0.metadata"
        dcp.save(state, storage_writer=writer, no_dist=True, use_collectives=together)
    return min(folder.glob(pattern)), partial(read_checkpoint, folder)


def npz_weights(save, folder):
    save(folder / "a.npz", **{"a/kernel": np.ones((2, 3)).T, "b": np.arange(3)})
    return folder / "a.npz", partial(read_checkpoint, folder / "a.npz")


def flax_msgpack(folder):
    tree = {"a": {"kernel": np.ones((2, 3), "f2"), "bias": np.ones(2, "i1")}, "n": [3, 0.5, 1j]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serialization, "MAX_CHUNK_SIZE", 8)
        (path := folder / "a.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    return path, partial(read_checkpoint, path)


def rare_tensors(name, folder):
    torch, path = pytest.importorskip("torch"), folder / name
    state = {"w": torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}

    class OnDevice:
        def __reduce__(self):
            arguments = np.ones(2, "f4"), torch.bfloat16, "xla:0", False
            return torch._utils._rebuild_device_tensor_from_numpy, arguments

    if name.endswith(".pt"):
        return pickle_of(state | {"x": OnDevice()}, path, partial(read_checkpoint, path))
    pytest.importorskip("safetensors.torch").save_file(state, path)
    return path, partial(read_checkpoint, path)


def pickle_of(saved, path, read):
    """A torch file's pickle, zipped again each time, or the checksum would hide all damage."""
    pytest.importorskip("torch").save(saved, path)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    (pickled := path.with_name("data.pkl")).write_bytes(entries["a/data.pkl"])

    def zip_and_read():
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (entries | {"a/data.pkl": pickled.read_bytes()}).items():
                archive.writestr(name, data)
        read()

    return pickled, zip_and_read


def replaced_weights(folder):
    weight, path = pytest.importorskip("torch").ones(2), folder / "a.pt"
    run = {"state_dict": {"w": weight}, "ema": [weight], "rate": np.float32(1)}
    return pickle_of(
        run, path, lambda: replace_tensors(find_file(str(path)), "state_dict", {}, io.BytesIO())
    )


def deepspeed(folder):
    torch, path = pytest.importorskip("torch"), folder / "a.pt"
    run = {"module": {"w": torch.ones(2)}, "param_shapes": [{"w": torch.Size([2])}]}
    run |= {"dp_world_size": 2, "mp_world_size": 1}
    return pickle_of(run, path, partial(read_checkpoint, path))


def orbax(name, folder):
    shutil.copytree(DATA / "checkpoint_v1", folder, dirs_exist_ok=True)
    return folder / name, partial(read_checkpoint, folder)


def stock_orbax(name, folder):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "a", {"w": np.ones(3)})
    return folder / "a" / name, partial(read_checkpoint, folder / "a")


def arrays_beside_tensors(folder):
    torch, path = pytest.importorskip("torch"), folder / "a.pt"
    run = {"rate": np.float32(0.1), "name": np.str_("a"), "seen": {1, 2}, "rng": np.arange(3)}
    model = {"w": torch.ones(2, dtype=torch.uint16), "b": np.ones((2, 2)).T}
    torch.save({"model": model, "run": run}, path, _use_new_zipfile_serialization=False)
    return path, partial(read_checkpoint, path)


def tokenizer_json(folder):
    """The checksum is made right again, or it would hide every other check."""
    path = shutil.copy(DATA / "weight_tokenizer_v1.json", folder / "a.json")

    def read():
        with contextlib.suppress(ValueError, AttributeError):
            content = json.loads(path.read_bytes())
            body = {
                k: v for k, v in content.items() if k not in ("format", "version", "fingerprint")
            }
            path.write_text(json.dumps(content | {"fingerprint": fingerprint(json.dumps(body))}))
        read_tokenizer(path)

    return path, read


def symmetry_json(folder):
    path = shutil.copy(DATA / "symmetry_v1.json", folder / "a.json")
    plans = json.loads(path.read_bytes())["torch"]
    state = {name: np.ones(plan["shape"], np.float32) for name, plan in plans.items()}

    def read():
        with mock.patch.object(weights.Symmetry, "fingerprint", mock.ANY):
            symmetry = weights.load_symmetry(path)
        symmetry.align(symmetry.permute(state, 0), state), repr(symmetry)

    return path, read


def tokens_to_decode(folder):
    weights.fit([STATE], token_size=4).save(saved := folder / "a.json")
    np.save(path := folder / "a.npy", np.zeros((2, 4), np.float32))
    arguments = map(str, (saved, path, folder / "a.safetensors"))
    return path, partial(weights_command.decode, *arguments, overwrite=True)


def calibration_set(suffix, folder):
    path = shutil.copy(DATA / f"calibration_v1.{suffix}", folder / "a")
    return path, lambda: every_row(calibration.load(path))


def read_trace(path):
    found = load_trace(path)
    tensors = [each for c in found.calls for each in (*c.inputs.values(), *c.outputs.values())]
    return repr(found), dict(found.state_dict), [each.read() for each in tensors]


def trace(folder):
    path = shutil.copy(DATA / "trace_v1.safetensors", folder / "a")
    return path, partial(read_trace, path)


def trace_index(folder):
    """The JSON inside a trace's header, in a file that is otherwise sound."""
    tensors, notes = safetensors.read_with_notes(find_file(str(DATA / "trace_v1.safetensors")), "")
    (path := folder / "index.json").write_text(notes["index"])

    def read():
        with open(folder / "a", "wb") as stream:
            safetensors.write(tensors, stream, notes | {"index": path.read_text("latin-1")})
        read_trace(folder / "a")

    return path, read


def recipe(folder):
    content = calibration.load(DATA / "calibration_v1.safetensors").recipe
    (folder / "a.txt").write_text(TEXTS["txt"] * 9)
    content["data"][0] |= {
        "data": [str(folder / "a.txt")],
        "options": {"field": "text", "limit": 99},
    }
    (path := folder / "a.json").write_text(json.dumps(content))
    tokenizer = tiny_tokenizer()

    def read():
        with parsing(str(path), "a recipe"):
            recipe = parse_json(path.read_bytes())
        calibration.rebuild(recipe, tokenizer=tokenizer)

    return path, read


def loader_state(folder):
    source = jaxdata.mix({"a": Numbers(9), "b": Numbers(5)}, {"a": 1, "b": 2}, size=20)
    batches = iter(jaxdata.loader(source, 2))
    next(batches)
    (path := folder / "a.json").write_text(json.dumps(batches.get_state()))

    def read():
        state = path.read_bytes()
        with contextlib.suppress(ValueError):  # The caller does the parsing.
            state = json.loads(state)
        batches.set_state(state)
        next(batches, None)

    return path, read


def cache_entry(folder):
    """A damaged entry is made again, not refused."""
    load = partial(tokens.load, DATA / "tokens/small.megatron.idx")
    expected = documents_of(load())
    [entry] = (each for each in folder.rglob("*") if each.is_file() and each.stat().st_size)
    (path := folder / "copy").write_bytes(entry.read_bytes())

    def read():
        entry.write_bytes(path.read_bytes())
        assert documents_of(load()) == expected

    return path, read


def records(name, folder):
    path, (_, form, *packing) = folder / name, name.split(".")
    if form == "parquet":
        table = pytest.importorskip("pyarrow").Table.from_pylist(ROWS)
        pytest.importorskip("pyarrow.parquet").write_table(table, path, row_group_size=4)
    else:
        packers = {"gz": partial(gzip.compress, mtime=0), "bz2": bz2.compress, "xz": lzma.compress}
        packers["zst"] = lambda data: pytest.importorskip("zstandard").compress(data)
        data = TEXTS[form].encode()
        path.write_bytes(packers[packing[0]](data) if packing else data)

    def read():
        found = None
        with contextlib.suppress(jaxdata.DataError):  # So that both ways meet the damage.
            opened = open_records(path)
            found = list(opened.pick(np.arange(opened.count)))
        whole = list(open_records(path).read())
        assert found is None or len(found) == len(whole)

    return path, read


def data_set(name, pattern, folder):
    path = FILES[name][0](folder)
    return min(folder.rglob(pattern)), lambda: (
        list(jaxdata.loader(path, 8, seed=0)),
        jaxdata.as_source(path).fingerprint,
    )


def image(form, folder):
    (folder / "cat").mkdir()
    (exif := Image.Exif())[0x0112] = 6
    (path := folder / f"cat/a.{form}").write_bytes(encoded(PIXELS[0], form, exif=exif))
    return path, lambda: jaxdata.as_source(folder, size=4)[0]


DATA_SETS = {
    "parquet": "*",
    "arrow file": "*",
    "arrow stream": "*",
    "compressed arrow": "*",
    "npz": "*",
    "compressed npz": "*",
    "array_record": "*",
    "tars": "*",
    "compressed tars": "*",
    "image table": "*",
    "save_to_disk": "*.arrow",
}
JSON_CASES = {
    "state.json": partial(data_set, "save_to_disk", "state.json"),
    "manifest": partial(stored, "corpus_v1/tokens.manifest.json", read_tokens, opened=""),
    "index.json": partial(other_trainer, write_litdata, "index.json"),
    "dataset_dict.json": partial(saved_records, "dataset_dict.json"),
    "shard index": shard_index,
    **{f"{family} config": partial(config, family) for family in CONFIGS},
    "_METADATA": partial(orbax, "_METADATA"),
    ".zarray": partial(orbax, "layer.weight/.zarray"),
    "weight tokenizer": tokenizer_json,
    "symmetry": symmetry_json,
    "recipe": recipe,
    "trace index": trace_index,
    "loader state": loader_state,
}
PACKED = ("a.txt.gz", "a.jsonl.zst", "a.csv.bz2", "a.json.xz")
CASES = {
    **{
        name: partial(stored, f"tokens/{name}", read_tokens)
        for name in ("small.raw.bin", "small.llmc.bin", "large.megatron.idx", "small.ds")
    },
    "small.ds.index": partial(stored, "tokens/small.ds.index", read_tokens),
    "small.ds.metadata": partial(stored, "tokens/small.ds.metadata", read_tokens),
    "small.ds.loss": loss_mask,
    "fairseq": fairseq,
    "lit-gpt": partial(other_trainer, write_litgpt, "train_0000000000.bin"),
    "litData": partial(other_trainer, write_litdata, "chunk-0-0.bin"),
    "OLMo mask": partial(other_trainer, write_olmo, "labels_mask_part_0000.npy"),
    "OLMo bounds": partial(other_trainer, write_olmo, "token_ids_part_0000.csv.gz"),
    "saved records": partial(saved_records, "*.arrow"),
    "titled table": titled_table,
    "stock _METADATA": partial(stock_orbax, "_METADATA"),
    "stock manifest": partial(stock_orbax, "manifest.ocdbt"),
    "arrays in a torch file": arrays_beside_tensors,
    "npy": npy,
    **{
        name: partial(stored, f"allamo/{name}", read_tokens)
        for name in ("list.pt", "stream.pt", "packed.alm", "dpo.alm")
    },
    **{f"{kind} alm": partial(alm, kind) for kind in ("zlib", "bz2", "xz")},
    "deflated pt": deflated,
    "legacy pt": partial(legacy, False),
    "pickled module": partial(legacy, True),
    **{name: partial(written, name) for name in ("a.safetensors", "a.pth")},
    **{
        name: partial(distributed, name, "torch_save")
        for name in (".metadata", "__0_0.distcp", "__0.metadata")
    },
    "safetensors distcp": partial(distributed, "__0_0.distcp", "safetensors"),
    "safetensors of a rank": partial(distributed, "shard-*", "huggingface"),
    "npz weights": partial(npz_weights, np.savez),
    "compressed npz weights": partial(npz_weights, np.savez_compressed),
    "msgpack": flax_msgpack,
    **{
        f"rare tensors in {name}": partial(rare_tensors, name) for name in ("a.pt", "a.safetensors")
    },
    "replaced weights": replaced_weights,
    "deepspeed": deepspeed,
    "rpg": partial(stored, "rpg/structure.cache", read_tokenizer, token_size=16, granularity=1),
    "tokens to decode": tokens_to_decode,
    "calibration set": partial(calibration_set, "safetensors"),
    **{f"calibration .{each}": partial(calibration_set, each) for each in ("pt", "npz")},
    "trace": trace,
    "cache entry": cache_entry,
    **{name: partial(records, name) for name in (*map("a.{}".format, TEXTS), "a.parquet", *PACKED)},
    **{name: partial(data_set, name, pattern) for name, pattern in DATA_SETS.items()},
    **{
        form: partial(image, form)
        for form in ("jpeg", "png", "webp", "tiff", "gif", "bmp", "avif", "ppm")
    },
    **JSON_CASES,
}
# Nearly any bytes are sound in these, or are put right.
FORGIVING = ("small.raw.bin", "small.ds.metadata", "cache entry")


@pytest.mark.parametrize("name", CASES)
def test_damage_gives_only_data_errors(name, tmp_path, request, monkeypatch):
    # A damaged path in a recipe could look like a hub id.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    path, read = CASES[name](request.getfixturevalue("cache") if "cache" in name else tmp_path)

    def read_bytes(content):
        path.write_bytes(content)
        read()

    least, mutate = 0 if name in FORGIVING else 0.1, json_mutants if name in JSON_CASES else mutants
    assert_only_data_errors(path.read_bytes(), read_bytes, TRIALS, least, seed=SEED, mutate=mutate)


@pytest.mark.parametrize("bug", [AttributeError, IndexError, KeyError, TypeError, ValueError])
@pytest.mark.parametrize(
    "name",
    ["legacy pt", "packed.alm", "a.safetensors", ".zarray", "rpg", "weight tokenizer", "npy"],
)
def test_a_bug_in_a_reader_is_not_blamed_on_the_file(name, bug, tmp_path, monkeypatch):
    """So the test above can fail. All these readers check shapes, and here that check is broken."""

    def broken(_shape):
        raise bug("A bug.")

    _, read = CASES[name](tmp_path)
    monkeypatch.setattr("jaxdata._util.limits.checked_shape", broken)
    with pytest.raises(bug, match="^'?A bug"):
        read()
