"""Reads ranges of a file on the hub, from the address that the hub redirects to.

The hub limits the rate of requests, and the servers that it redirects to do not.
"""

import dataclasses
import os
import threading
from typing import Any

from jaxdata._files.hub.client import client, hub_api, retried_by_us
from jaxdata._files.remote.clients import status_of
from jaxdata._files.remote.ranged import RemoteFile
from jaxdata._files.remote.retries import TransientError, is_transient


@dataclasses.dataclass
class _Redirect:
    address: str = ""
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


_redirects: dict[tuple[int, str, Any], _Redirect] = {}
"""By process, URL and token. A forked process must not inherit a held lock."""


@dataclasses.dataclass(frozen=True)
class HubFile(RemoteFile):
    url: str
    """The file's URL at one commit, so that a push does not change what is read."""

    def request(self, start: int, stop: int) -> bytes:
        address = self._address()
        try:
            return self._get(address, start, stop)
        except client().errors.HfHubHTTPError as error:
            if is_transient(status_of(error)):
                raise
        return self._get(self._address(expired=address), start, stop)

    @property
    def _token(self) -> Any:
        return self.access.storage_options.get("token")

    def _address(self, expired: str = "") -> str:
        """The address to read from. If many threads need a new one, only one asks the hub."""
        redirect = _redirects.setdefault((os.getpid(), self.url, self._token), _Redirect())
        with redirect.lock:
            if redirect.address in ("", expired):
                with retried_by_us():
                    about = hub_api(self.access).get_hf_file_metadata(url=self.url)
                redirect.address = about.location
            return redirect.address

    def _get(self, address: str, start: int, stop: int) -> bytes:
        utils = client().utils
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        if address.split("/")[:3] == self.url.split("/")[:3]:  # No other host gets the token.
            headers |= utils.build_hf_headers(token=self._token)
        reply = utils.http_backoff("GET", address, headers=headers, timeout=60)
        utils.hf_raise_for_status(reply)
        whole = (reply.status_code, start, stop) == (200, 0, self.size)
        if not whole and not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise TransientError("the server did not send the range that was asked for")
        return reply.content
