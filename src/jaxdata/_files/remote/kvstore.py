"""Tells TensorStore how to reach a folder: at the same endpoint as fsspec, and as the same user."""

import atexit
import functools
import os
import re
import tempfile
from collections.abc import Mapping
from typing import IO, Any

from jaxdata._files.access import Access, is_http, is_url
from jaxdata._files.atomic import remove_in_owner
from jaxdata._files.remote.clients import call_client, file_system, options_for
from jaxdata.errors import DataError

# These change how fsspec caches or how long it waits, and never what is read or from where.
_TUNING = {"use_listings_cache", "listings_expiry_time", "skip_instance_cache", "block_size"}
_S3_OPTIONS = {
    *("anon", "key", "secret", "token", "username", "password", "profile", "endpoint_url"),
    *("use_ssl", "requester_pays", "default_block_size", "default_cache_type", "max_concurrency"),
    *(f"client_kwargs.{each}" for each in ("endpoint_url", "region_name", "aws_session_token")),
    *(f"client_kwargs.aws_{each}" for each in ("access_key_id", "secret_access_key")),
    *(f"config_kwargs.{each}" for each in ("region_name", "max_pool_connections", "retries")),
    *(f"config_kwargs.{each}_timeout" for each in ("connect", "read")),
}
_GCS_OPTIONS = {
    *("token", "project", "access", "endpoint_url", "requester_pays", "consistency"),
    *("cache_timeout", "requests_timeout", "timeout", "session_kwargs.trust_env"),
}
_AMAZON = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")
_GOOGLE = "https://storage.googleapis.com"


def kvstore_spec(folder: str, access: Access) -> dict[str, Any]:
    """TensorStore's spec for a folder. It may hold secrets, and changes when a token is renewed."""
    if not is_url(folder):
        return {"driver": "file", "path": f"{folder}/"}
    if is_http(folder):
        options = _checked_options(folder, access, {"headers"})
        return _http(f"{folder}/", options.get("headers", {}))
    protocol, _, place = folder.partition("://")
    bucket, _, path = f"{place}/".partition("/")
    if protocol in ("s3", "s3a"):
        options = _checked_options(folder, access, _S3_OPTIONS)
        store = call_client(folder, lambda: _s3(file_system(folder, access), options))
    elif protocol in ("gs", "gcs"):
        options = _checked_options(folder, access, _GCS_OPTIONS)
        store = call_client(folder, lambda: _gcs(file_system(folder, access), options, bucket))
    else:
        raise DataError(
            f"{folder} was written by Orbax, so TensorStore reads it, and that cannot reach "
            f"{protocol}://. Download the folder, and give its path."
        )
    return store | {"path": path} | ({} if store["driver"] == "http" else {"bucket": bucket})


def _checked_options(folder: str, access: Access, known: set[str]) -> dict[str, Any]:
    options = options_for(folder, access)
    given = set()
    for name, value in options.items():
        if name.endswith("_kwargs"):
            given |= {f"{name}.{inner}" for inner in value or ()}
        elif value is not None:
            given.add(name)
    if unknown := sorted(given - known - _TUNING):
        raise DataError(
            f"{folder} was written by Orbax, so TensorStore reads it, and that cannot take "
            f"{', '.join(unknown)} from storage_options. Leave that out, or download the folder."
        )
    return options


def _http(url: str, headers: Mapping[str, str]) -> dict[str, Any]:
    lines = [f"{name}: {value}" for name, value in headers.items()]
    return {"driver": "http", "base_url": url, "headers": lines}


def _s3(system: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    store: dict[str, Any] = {"driver": "s3", "requester_pays": bool(options.get("requester_pays"))}
    resolved = system.s3.meta  # It has also looked at the environment and at AWS's own settings.
    if not _AMAZON.fullmatch(resolved.endpoint_url):
        region = resolved.region_name.replace("aws-global", "us-east-1")
        store |= {"endpoint": resolved.endpoint_url.rstrip("/"), "aws_region": region}
    keys = {
        name: system.client_kwargs.get(name) or value
        for name, value in {
            "aws_access_key_id": system.key,
            "aws_secret_access_key": system.secret,
            "aws_session_token": system.token,
        }.items()
    }
    if system.anon:
        store["aws_credentials"] = {"type": "anonymous"}
    elif keys["aws_access_key_id"]:
        lines = "".join(f"{name} = {value}\n" for name, value in keys.items() if value)
        file = _credentials_file(f"[jaxdata]\n{lines}").name
        store["aws_credentials"] = {
            "type": "profile",
            "profile": "jaxdata",
            "credentials_file": file,
        }
    elif options.get("profile"):
        store["aws_credentials"] = {"type": "profile", "profile": options["profile"]}
    return store


@functools.cache
def _credentials_file(content: str) -> IO[str]:
    """TensorStore takes keys only from a file. This one is private, and is deleted at exit."""
    with tempfile.NamedTemporaryFile("w", prefix="jaxdata-", delete=False) as file:
        atexit.register(remove_in_owner, file.name, os.getpid())
        file.write(content)
    return file


def _gcs(system: Any, options: Mapping[str, Any], bucket: str) -> dict[str, Any]:
    endpoint, payer = system._location, system.requester_pays
    if endpoint == _GOOGLE and options.get("token") is None and not payer:
        return {"driver": "gcs"}
    # The gcs driver takes neither an endpoint nor credentials, and objects also have plain URLs.
    headers: dict[str, str] = {}
    system.credentials.apply(headers)
    if payer:
        headers["x-goog-user-project"] = payer if isinstance(payer, str) else system.project
    return _http(f"{endpoint.rstrip('/')}/{bucket}/", headers)
