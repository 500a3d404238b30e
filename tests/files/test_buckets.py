"""S3 and GCS against real servers, and Orbax checkpoints wherever they are."""

import contextlib
import errno
import functools
import itertools
import os
import shutil
import traceback

import fsspec
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxdata
from jaxdata import DataError, checkpoints, tokens, weights
from jaxdata._files import claims
from jaxdata._files.access import Access
from jaxdata._files.destinations import new_file, new_folder
from jaxdata._files.remote.clients import file_system
from jaxdata._files.remote.kvstore import kvstore_spec
from jaxdata.weights._models import find_members
from tests.helpers import (
    assert_same,
    documents_of,
    random_documents,
    run_python,
    write_megatron,
)
from tests.servers import Handler, serving, serving_gcs, serving_s3
from tests.sources.files import write_tar


class Place:
    """A folder at a URL, which `upload` makes equal to a local one."""

    def __init__(self, url, options, local=None):
        self.url, self.options, self.local = url, {"storage_options": options}, local
        if local is None:
            self.system = fsspec.filesystem(url.partition(":")[0], **options)

    def upload(self, folder, skipping=()):
        files = [each for each in folder.rglob("*") if each.is_file() and each.name not in skipping]
        for file in files:
            if self.local:
                (self.local / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, self.local / file.relative_to(folder))
            else:
                self.system.pipe_file(f"{self.url}/{file.relative_to(folder)}", file.read_bytes())


@pytest.fixture(scope="module")
def s3():
    with serving_s3() as options:
        yield options


@pytest.fixture
def gcs():
    with serving_gcs() as server:
        yield server


@pytest.fixture
def place(request, tmp_path):
    if request.param == "s3":
        yield Place(f"s3://bucket/{tmp_path.name}", request.getfixturevalue("s3"))
    elif request.param == "gs":
        yield Place(f"gs://bucket/{tmp_path.name}", request.getfixturevalue("gcs").options)
    elif request.param == "http":
        with serving(tmp_path) as server:
            yield Place(f"{server.url}/served", {}, tmp_path / "served")
    else:
        yield Place(str(tmp_path / "served"), {}, tmp_path / "served")


buckets = pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
everywhere = pytest.mark.parametrize("place", ["disk", "http", "s3", "gs"], indirect=True)


def arrays(value):
    return {name: np.full(4, value, np.float32) for name in "ab"}


def save(kind, folder, value):
    if kind == "ours":
        checkpoints.write(arrays(value), folder)
    else:
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=kind == "ocdbt")
        ocp.Checkpointer(handler).save(folder, arrays(value))
    for path in folder.rglob("*"):
        os.utime(path, (value, value))
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    kinds = "ours", "ocdbt", "zarr"
    return {kind: [save(kind, folder / f"{kind}{n}", n) for n in (1, 2)] for kind in kinds}


@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_the_gcs_emulator_keeps_every_byte(place):
    for data in b"a\r", b"a\n", b"\r\n", b"\na\r\r", bytes(range(256)):
        place.system.pipe_file(f"{place.url}/a", data)
        assert place.system.cat_file(f"{place.url}/a") == data


@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_gcs_gives_the_same_documents_as_the_disk(place, tmp_path):
    for number in 1, 2, 10:
        write_megatron(tmp_path / str(number), random_documents(number, 5))
    place.upload(tmp_path)
    for path in place.url, f"{place.url}/*.bin":
        corpus = tokens.load(path, **place.options)
        assert documents_of(corpus) == documents_of(tokens.load(tmp_path))
    with pytest.raises(DataError, match="does not exist"):
        tokens.load(f"{place.url}/no.bin", **place.options)


@pytest.mark.parametrize("place", ["gs"], indirect=True)
@pytest.mark.parametrize("name", ["orbax", "a.safetensors"])
def test_checkpoints_go_to_gcs_and_come_back(place, name):
    url = f"{place.url}/{name}"
    checkpoints.write(arrays(1), url, **place.options)
    checkpoints.convert(url, f"{url}-again", verify=True, **place.options)
    assert_same(dict(checkpoints.read(f"{url}-again", **place.options)), arrays(1))
    with pytest.raises(DataError, match="exists"):
        checkpoints.write(arrays(1), url, **place.options)


@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_a_new_generation_is_not_blended(place):
    url = f"{place.url}/a.bin"
    place.system.pipe(url, np.full(99, 1, "<u2").tobytes())
    rows = tokens.blocks(tokens.load(url, **place.options), 8)
    place.system.pipe(url, np.full(99, 2, "<u2").tobytes())
    with pytest.raises(DataError, match="a.bin is gone since it was opened, or was replaced"):
        rows[5]


def test_a_403_from_gcs_is_a_matter_of_permissions_and_is_not_retried(gcs):
    url, options = "gs://bucket/a.bin", {"storage_options": gcs.options}
    fsspec.filesystem("gs", **gcs.options).pipe(url, np.full(99, 1, "<u2").tobytes())
    rows = tokens.blocks(tokens.load(url, **options), 8)
    gcs.fault = lambda request: 403
    gcs.requests.clear()
    with pytest.raises(DataError, match="a.bin is denied.*permissions"):
        rows[5]
    assert gcs.requests.total() == 1
    with pytest.raises(DataError, match="a.bin is denied.*permissions"):
        tokens.load(url, **options)


@buckets
def test_an_empty_folder_is_a_destination_and_no_other_is(place):
    for name in "empty/", "full/inner/a", "hidden/.a":
        key = f"{place.url.partition('bucket/')[2]}/{name}"
        if "gs:" in place.url:  # The file systems would strip the slash that marks a folder.
            from gcsfs.core import simple_upload

            fsspec.asyn.sync(place.system.loop, simple_upload, place.system, "bucket", key, b"")
        else:
            place.system.call_s3("put_object", Bucket="bucket", Key=key, Body=b"")
    assert place.system.isdir(f"{place.url}/empty")
    checkpoints.write(arrays(1), f"{place.url}/empty", **place.options)
    assert_same(dict(checkpoints.read(f"{place.url}/empty", **place.options)), arrays(1))
    for name in "full", "hidden":
        with pytest.raises(DataError, match="exists"):
            checkpoints.write(arrays(1), f"{place.url}/{name}", **place.options)


@pytest.mark.parametrize("place", ["http", "s3", "gs"], indirect=True)
@pytest.mark.parametrize("rows", [40, 1])
def test_skipping_bad_rows_does_not_skip_a_replaced_object(place, tmp_path, rows):
    def upload(value, count):
        (tmp_path / "new").mkdir(exist_ok=True)
        write_tar(tmp_path / "new/a.tar", [(f"{n}.cls", b"%d" % value) for n in range(count)])
        os.utime(tmp_path / "new/a.tar", (value, value))
        place.upload(tmp_path / "new")

    upload(1, 40)
    last = jaxdata.select(jaxdata.as_source(f"{place.url}/a.tar", **place.options), [38, 39])
    batches = jaxdata.loader(last, 2, transform=lambda row, _: row, on_error="skip")
    upload(2, rows)
    with pytest.raises(DataError, match="^In .* was (rewritten|replaced)"):
        list(batches)


def file_at(place):
    return new_file(f"{place.url}/a", overwrite=False, access=Access(**place.options))


def folder_at(place):
    is_result = {"a", "b", "c"}.issuperset
    return new_folder(
        place.url, overwrite=False, is_result=is_result, access=Access(**place.options)
    )


def contents(place):
    place.system.invalidate_cache()
    return {os.path.basename(k): place.system.cat_file(k) for k in place.system.find(place.url)}


@buckets
def test_of_two_writers_of_an_object_one_succeeds(place, monkeypatch):
    monkeypatch.setattr(type(place.system), "isfile", None, raising=False)  # The server decides.
    with pytest.raises(DataError, match="exists"), file_at(place) as slow:  # noqa: PT012
        slow.write(b"slow")
        with file_at(place) as quick:
            quick.write(b"quick")
    assert contents(place) == {"a": b"quick"}


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_store_without_conditional_uploads_is_still_written(place, monkeypatch):
    put_file = type(place.system)._put_file

    def refusing(system, *arguments, mode="overwrite"):
        if mode == "create":
            raise OSError(errno.ENOSYS, "A header implies functionality that is not implemented")
        return fsspec.asyn.sync(system.loop, put_file, system, *arguments)

    system = file_system(place.url, Access(**place.options))
    monkeypatch.setattr(system, "put_file", functools.partial(refusing, system))
    with file_at(place) as stream:
        stream.write(b"new")
    assert contents(place) == {"a": b"new"}


@buckets
def test_a_folder_is_taken_over_from_a_writer_that_is_killed_or_slow(place):
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.raises(DataError, match="Another process"))
        first = stack.enter_context(folder_at(place))
        first.write("a", b"first")
        first.write("c", b"first")
        with folder_at(place) as second:
            second.write("a", b"second")
            with pytest.raises(DataError, match="Another process"):
                first.write("b", b"first")
            for name in "bc":  # Uploads that were on their way.
                place.system.pipe_file(f"{place.url}/{name}", b"first")
            second.write("b", b"second")
    assert contents(place) == {"a": b"second", "b": b"second"}


def test_two_writers_of_a_folder_never_both_succeed_whenever_the_second_comes(
    tmp_path, monkeypatch
):
    """It runs whole between any two requests of the first, which may be recovering a write."""

    def write(value):
        with contextlib.suppress(DataError):
            with folder_at(place) as folder:
                for name in "ab":
                    folder.write(name, value)
            succeeded.append(value)

    def counted(request, *arguments, **options):
        if next(requests) == moment:
            write(b"second")
        return request(*arguments, **options)

    for name in "upload", "delete", "files_below", "call_client":
        monkeypatch.setattr(claims, name, functools.partial(counted, getattr(claims, name)))
    for leftovers, moment in itertools.product([[], ["_UNFINISHED", "c"]], range(18)):
        place, succeeded = Place(f"memory://{tmp_path.name}/{len(leftovers)}-{moment}", {}), []
        for name in leftovers:
            place.system.pipe_file(f"{place.url}/{name}", b"")
        requests = itertools.count()
        write(b"first")
        (value,) = succeeded
        assert contents(place) == {"a": value, "b": value}


@pytest.mark.parametrize("place", ["s3"], indirect=True)
@pytest.mark.parametrize("step", [None, 3])
def test_a_killed_conversion_is_cleared_unless_other_files_have_come(place, tmp_path, step):
    def convert(tensors):
        checkpoints.write(tensors, tmp_path / "a.safetensors", overwrite=True)
        checkpoints.convert(tmp_path / "a.safetensors", place.url, step=step, **place.options)

    folder = place.url + f"/{step}" * bool(step)
    convert(arrays(1) | {"stale": np.ones(2)})
    place.system.pipe({f"{folder}/_UNFINISHED": b"", f"{folder}/notes/a.txt": b"mine"})
    with pytest.raises(DataError, match="other files, such as notes"):
        convert(arrays(2))
    place.system.rm(f"{folder}/notes/a.txt")
    convert(arrays(2))
    assert_same(dict(checkpoints.read(folder, **place.options)), arrays(2))
    place.system.invalidate_cache()
    assert not [x for x in place.system.find(folder) if "stale" in x or "_UNFINISHED" in x]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_the_file_of_keys_outlives_a_fork_and_not_its_owner():
    code = """
import os, sys
from jaxdata._files.remote.kvstore import _credentials_file
path = _credentials_file("dummy").name
if not os.fork():
    sys.exit()
os.wait()
assert os.path.exists(path)
print(path, end="")
"""
    assert not os.path.exists(run_python(code).stdout)


@pytest.mark.parametrize("place", ["http", "s3", "gs"], indirect=True)
def test_a_zoo_has_the_same_members_as_on_a_disk(place, saved, tmp_path):
    zoo = tmp_path / "zoo"
    shutil.copytree(saved["ours"][0], zoo / "m1")
    shutil.copytree(saved["ocdbt"][1], zoo / "m2/default")
    checkpoints.write(arrays(3), zoo / "m3.safetensors")
    checkpoints.write(arrays(4), zoo / "m4/model.safetensors")
    shutil.copytree(saved["ours"][0], zoo / "m5.orbax-checkpoint-tmp")
    (zoo / "more").mkdir()
    (zoo / "more/notes.md").write_text("No model.")
    place.upload(zoo)
    for path, count in {"": 4, "/m[12]": 2, "/m1": 1}.items():
        members = find_members(place.url + path, Access(**place.options))
        local = find_members(f"{zoo}{path}", Access())
        assert [each.removeprefix(place.url) for each in members] == [
            each.removeprefix(str(zoo)) for each in local
        ]
        assert len(members) == count
    fitted = weights.fit(f"{place.url}/m[134]*", **place.options)
    assert fitted.fingerprint == weights.fit(f"{zoo}/m[134]*").fingerprint


@everywhere
@pytest.mark.parametrize("kind", ["ours", "ocdbt", "zarr"])
def test_an_orbax_checkpoint_that_is_saved_over_is_not_blended(place, saved, kind):
    place.upload(saved[kind][0])
    lazy = checkpoints.read(place.url, **place.options)
    assert lazy["a"].tolist() == [1] * 4
    # A copy that is under way has not reached the markers. Only a listing can show that.
    is_listed = not place.url.startswith("http")
    place.upload(saved[kind][1], skipping=("_METADATA", "_CHECKPOINT_METADATA") * is_listed)
    with pytest.raises(DataError, match="rewritten|replaced|no longer has"):
        lazy["b"]
    assert checkpoints.read(place.url, **place.options)["b"].tolist() == [2] * 4


@pytest.mark.parametrize("kind", ["ours", "ocdbt", "zarr"])
def test_an_orbax_folder_that_is_exchanged_is_not_blended(saved, tmp_path, kind):
    lazy = checkpoints.read(shutil.copytree(saved[kind][0], tmp_path / "last"))
    os.rename(tmp_path / "last", tmp_path / "old")
    shutil.copytree(saved[kind][1], tmp_path / "last")
    with pytest.raises(DataError, match="rewritten|no longer has"):
        lazy["b"]


def test_tensorstore_signs_with_the_given_keys(s3, saved, monkeypatch):
    """moto refuses requests for private objects that are not signed."""
    Place("s3://bucket/signed", s3).upload(saved["ocdbt"][0])
    spec = kvstore_spec("s3://bucket/signed", Access(storage_options=s3))
    assert os.stat(spec["aws_credentials"]["credentials_file"]).st_mode & 0o077 == 0
    options = {"client_kwargs": {"aws_access_key_id": "a", "aws_secret_access_key": "b"}}
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3["endpoint_url"])
    assert_same(dict(checkpoints.read("s3://bucket/signed", storage_options=options)), arrays(1))


def test_tensorstore_sends_the_gcs_token_and_follows_its_renewal(gcs, saved):
    from google.oauth2.credentials import Credentials

    token = Credentials("first")
    place = Place("gs://bucket/private", gcs.options | {"token": token})
    place.upload(saved["ocdbt"][0])
    gcs.fault = lambda request: 403 * (request.headers["Authorization"] != f"Bearer {token.token}")
    lazy = checkpoints.read(place.url, **place.options)
    token.token = "second"
    assert_same(dict(lazy), arrays(1))


def test_tensorstore_sends_headers_and_no_error_shows_them(saved):
    class Private(Handler):
        def do_GET(self):
            return super().do_GET() if self.headers["X-Key"] == secret else self.answer(401)

    secret = "hunter" + "2"
    with serving(saved["zarr"][0], handler=Private) as server:
        lazy = checkpoints.read(server.url, storage_options={"headers": {"X-Key": secret}})
        assert lazy["a"].tolist() == [1] * 4
        server.fault = lambda path, _: 403 if path.endswith("b/0") else None
        with pytest.raises(DataError, match="cannot be read") as error:
            lazy["b"]
    assert secret not in "".join(traceback.format_exception(error.value))


def test_what_tensorstore_cannot_take_is_refused(s3, saved):
    Place("s3://bucket/refused", s3).upload(saved["ocdbt"][0])
    options = s3 | {"client_kwargs": {"verify": False}}
    with pytest.raises(DataError, match="cannot take client_kwargs.verify"):
        checkpoints.read("s3://bucket/refused", storage_options=options)
    Place("memory://refused", {}).upload(saved["ocdbt"][0])
    with pytest.raises(DataError, match="cannot reach memory://"):
        checkpoints.read("memory://refused")


def test_proxy_variables_are_honoured(tmp_path):
    """The proxy refuses everything, and the server behind it is never asked."""
    code = """
import sys
from jaxdata import DataError
from jaxdata._files.access import Access
from jaxdata._files.find import find_file
for url, options in {
    sys.argv[1] + "/by-http": {},
    "gs://bucket/by-gs": {"token": "anon", "project": "none", "endpoint_url": sys.argv[1]},
    "s3://bucket/by-s3": {"anon": True, "endpoint_url": sys.argv[1]},
}.items():
    try:
        find_file(url, Access(storage_options=options))
    except DataError:
        pass
"""

    class Proxy(Handler):
        do_HEAD = Handler.do_GET

    with serving(tmp_path, handler=Proxy) as proxy, serving(tmp_path, handler=Proxy) as server:
        proxy.fault = server.fault = lambda *_: 403
        variables = {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
        run_python(code, server.url, AWS_EC2_METADATA_DISABLED="true", **variables)
    assert not server.requests
    for each in "http", "gs", "s3":
        assert f"by-{each}" in str(proxy.requests)
