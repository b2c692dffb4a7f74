"""Fetch a small file, within limits on time and size."""

from __future__ import annotations

import queue
import re
import threading

from . import PatchError

TIME_LIMIT_SECONDS = 30.0
SIZE_LIMIT_BYTES = 10 * 2**20


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def redacted(url: str) -> str:
    """The URL without the parts that may hold a password or a token."""
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)


def fetch(url: str) -> bytes:
    if not is_url(url):
        raise PatchError(f"{redacted(url)} is not an http or https URL; use --patch-file for a local file")
    try:
        import requests
    except ImportError:
        raise PatchError("URLs need requests; run `pip install requests`, or download the file first") from None
    outcome: queue.SimpleQueue[bytes | str] = queue.SimpleQueue()

    def download() -> bytes | str:
        try:
            with requests.get(url, stream=True, timeout=TIME_LIMIT_SECONDS + 1) as response:
                if response.status_code != 200:
                    return f"HTTP status {response.status_code}"
                body = bytearray()
                for chunk in response.iter_content(2**16):
                    body += chunk
                    if len(body) > SIZE_LIMIT_BYTES:
                        return f"it is larger than {SIZE_LIMIT_BYTES / 2**20:g} MiB"
                return bytes(body)
        except Exception as error:  # Its text would repeat the whole URL.
            return type(error).__name__

    # The timeout of requests holds for each read, so a server that trickles would never reach it.
    threading.Thread(target=lambda: outcome.put(download()), daemon=True).start()
    try:
        result = outcome.get(timeout=TIME_LIMIT_SECONDS)
    except queue.Empty:
        result = f"it took longer than {TIME_LIMIT_SECONDS:g} s"
    if isinstance(result, str):
        raise PatchError(f"cannot download {redacted(url)} ({result}); check the URL, or use a local file")
    return result
