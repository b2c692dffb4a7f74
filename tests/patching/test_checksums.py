import codecs
import hashlib
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gradloc._tools.patching import PatchError, checksum, download

WRONG = "0" * 64
FORMS = {
    "bare": "{lower}",
    "sha256sum": "{lower}  one.patch\n",
    "binary mode": "{upper} *patches/one.patch\r\n",
    "escaped name": "\\{lower}  a\\\\one.patch\n",
    "standard input": "{lower}  -\n",
    "tagged": "SHA256 (one.patch) = {lower}\n",
    "openssl": "SHA2-256(one.patch)= {lower}\n",
    "several files": f"{WRONG}  none.patch\n{{lower}}  one.patch\n{WRONG}  one.patch.old\n",
    "certutil": "SHA256 hash of one.patch:\r\n{lower}\r\nCertUtil: -hashfile command completed successfully.\r\n",
    "old certutil": "SHA256 hash of file one.patch:\r\n{spaced}\r\n",
    "Get-FileHash": "\r\nAlgorithm  Hash  Path\r\n---------  ----  ----\r\nSHA256     {upper}  C:\\one.patch\r\n",
    "Format-List": "Algorithm : SHA256\r\nHash      : {upper}\r\nPath      : C:\\one.patch\r\n",
}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    digest = hashlib.sha256(b"patch")
    text = FORMS[form].format(
        lower=digest.hexdigest(), upper=digest.hexdigest().upper(), spaced=digest.digest().hex(" ")
    )
    for encoding in ("utf-8", "utf-8-sig"):
        checksum.verify(b"patch", "one.patch", text.encode(encoding), "sums")
        with pytest.raises(PatchError, match="mismatch"):
            checksum.verify(b"other", "one.patch", text.encode(encoding), "sums")
    with pytest.raises(PatchError, match="save a file as UTF-8, not UTF-16"):
        checksum.verify(b"patch", "one.patch", text.encode("utf-16"), "sums")


def test_every_checksum_given_must_match(tree, patch):
    right = ["--patch-file", patch, "--patch-sha256", sha256(patch).upper(), "--sha256-file", f"{patch}.sha256"]
    patch.with_name("wrong").write_text(WRONG)
    assert "mismatch" in tree.refuses(*right, "--sha256-file", patch.with_name("wrong"))
    assert "mismatch" in tree.refuses("--patch-sha256", WRONG, *right, "--no-verify")
    for malformed in ("", sha256(patch)[:-1], sha256(patch) + "0"):
        assert "no sha256" in tree.refuses(*right, "--patch-sha256", malformed)
    assert tree.apply(*right)[0] == 0


def test_a_patch_without_a_checksum_needs_no_verify(tree, patch):
    bare = patch.rename(patch.with_name("bare.patch"))
    assert "--no-verify" in tree.refuses("--patch-file", bare, "--force")
    assert tree.apply("--patch-file", bare, "--no-verify")[0] == 0


SAVED = {
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "BOM": lambda text: codecs.BOM_UTF8 + text,
    "BOM and some CRLF": lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n", 9),
    "no final newline": lambda text: text[:-1],
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_patch_that_an_editor_saved_fails_its_checksum_and_else_applies_whole(tree, source, patch, saved):
    patch.write_bytes(SAVED[saved](patch.read_bytes()))
    assert "line ends (CRLF) or added a BOM" in tree.refuses("--patch-file", patch)
    assert tree.apply("--patch-file", patch, "--patch-sha256", sha256(patch))[1].startswith("applied: 3 files")
    assert tree.snapshot(".gradloc") == source.snapshot()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = tmp_path / self.path[1:].partition("?")[0]
            self.send_response(200 if file.is_file() or self.path == "/trickle" else 404)
            self.end_headers()
            with suppress(OSError):
                while self.path == "/trickle" and not closing.wait(0.02):
                    self.wfile.write(b"x")
                self.wfile.write(file.read_bytes())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        closing.set()
        server.shutdown()


def test_urls(tree, source, patch, server):
    url = f"{server}/one.patch"
    assert "no checksum" in tree.refuses("--patch-url", url)
    message = tree.refuses("--patch-url", f"{server}/absent?token=secret")
    assert "404" in message and "secret" not in message
    assert tree.apply("--patch-url", url, "--sha256-file", f"{url}.sha256")[0] == 0
    assert tree.snapshot(".gradloc") == source.snapshot()


def test_url_limits(tree, patch, server, monkeypatch):
    monkeypatch.setattr(download, "SIZE_LIMIT_BYTES", 100)
    assert "larger than" in tree.refuses("--patch-url", f"{server}/one.patch", "--no-verify")
    monkeypatch.setattr(download, "TIME_LIMIT_SECONDS", 0.2)
    assert "longer than" in tree.refuses("--patch-url", f"{server}/trickle", "--no-verify")
    monkeypatch.setitem(sys.modules, "requests", None)
    assert "pip install requests" in tree.refuses("--patch-url", f"{server}/one.patch")
