"""Fetching an image by its URL, within limits, and keeping it for the next run."""

import hashlib
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import requests
import tenacity
import urllib3

from quantrun import __version__
from quantrun.data.examples import Unusable
from quantrun.store.files import write_unsynced

MAX_IMAGE_BYTES = 64 * 2**20
ATTEMPTS = 3
_MAX_REDIRECTS = 5
_PAUSE_SECONDS = 0.5


class _Transient(Unusable):
    """A download failed in such a way that another attempt may succeed."""


def too_large() -> Unusable:
    return Unusable(f"is over {MAX_IMAGE_BYTES // 2**20} MiB")


def shown_url(url: str) -> str:
    """The URL as messages show it: without its query and user name, which often are credentials."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "its URL"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"[:200]


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "quantrun" / "images"


@dataclass(frozen=True)
class Downloader:
    """Fetches images over HTTP, with retries, a size limit and a cache folder."""

    cache: Path
    # The time limit of one attempt, from connecting to the last byte.
    seconds: float

    def _cached(self, url: str) -> Path:
        return self.cache / hashlib.sha256(url.encode()).hexdigest()

    def get(self, url: str) -> bytes:
        """The URL's content, from the cache if it is there. Raises Unusable if it cannot be fetched."""
        with suppress(OSError):
            return self._cached(url).read_bytes()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            wait=tenacity.wait_incrementing(_PAUSE_SECONDS, _PAUSE_SECONDS),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            reraise=True,
        )
        return retrying(self._fetch, url)

    def keep(self, url: str, content: bytes) -> None:
        """Cache content that has proved to be an image. A cache that cannot be written only costs another download."""
        with suppress(OSError):
            if not self._cached(url).exists():
                self.cache.mkdir(parents=True, exist_ok=True)
                write_unsynced(self._cached(url), content)

    def _fetch(self, url: str) -> bytes:
        deadline, late = time.monotonic() + self.seconds, _Transient(f"did not arrive within {self.seconds:g} s")
        try:
            with requests.Session() as session:
                session.headers["User-Agent"], session.max_redirects = f"quantrun/{__version__}", _MAX_REDIRECTS
                # requests would read a redirect's body, however long it is.
                session.hooks["response"] = [lambda response, **_: response.close() if response.is_redirect else None]
                with session.get(url, stream=True, timeout=self.seconds) as response:
                    if (status := response.status_code) != 200:
                        raise (_Transient if status in (408, 429) or status >= 500 else Unusable)(
                            f"gives HTTP {status}"
                        )
                    announced, content = response.headers.get("Content-Length", ""), bytearray()
                    if announced.isdecimal() and int(announced) > MAX_IMAGE_BYTES:
                        raise too_large()
                    # read1 returns whatever has arrived, so a server that trickles cannot outlast the deadline.
                    while chunk := response.raw.read1(2**20, decode_content=True):
                        content += chunk
                        if len(content) > MAX_IMAGE_BYTES:
                            raise too_large()
                        if time.monotonic() > deadline:
                            raise late
                    return bytes(content)
        except requests.TooManyRedirects:
            raise Unusable(f"redirects more than {_MAX_REDIRECTS} times") from None
        except (requests.Timeout, urllib3.exceptions.TimeoutError):
            raise late from None
        except ValueError:
            raise Unusable("is not a valid URL") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise _Transient(f"cannot be fetched ({type(error).__name__})") from None
