"""`gradloc watch` as a process, and its messages as a local server gets them from Apprise."""

import json
import logging
import os
import pty
import queue
import select
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import apprise.decorators
import pytest

from gradloc._cli import main
from gradloc._tools.watch.follower import Message
from gradloc._tools.watch.notifier import Notifier

SECRET = "s3cr3tT0ken"


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.status
        (self.server.taken if status == 200 else self.server.refused).put(body)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    servers = []

    def start(status=200):
        servers.append(server := HTTPServer(("127.0.0.1", 0), Service))
        server.status, server.taken, server.refused = status, queue.Queue(), queue.Queue()
        server.address = f"json://user:{SECRET}@127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def collapse(path, steps=60):
    rows = (f"{step},{(0.8 if step < 50 else 0.1) + step % 3 / 100}\n" for step in range(1, steps + 1))
    path.write_text("step,reward\n" + "".join(rows))
    return path


def start(*arguments, **options):
    """The watch hears Ctrl-C even if the tests are a background job, which ignores it."""
    command = [sys.executable, "-m", "gradloc", "watch", *map(str, arguments), "--every=0.05"]
    return subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options)


def test_a_service_that_is_down_ends_nothing_and_gets_its_message_later(serve, tmp_path):
    service, log = serve(500), collapse(tmp_path / "log.csv")
    with start(log, "--notify", service.address, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as watch:
        try:
            service.refused.get(timeout=60)
            service.status = 200
            message = service.taken.get(timeout=60)
            watch.send_signal(signal.SIGINT)
            printed, _ = watch.communicate(timeout=60)
        finally:
            watch.kill()
    assert message["title"] == "GradLoc: The run has failed since step 50 (unknown)" and message["type"] == "failure"
    assert "the reward fell from 0.81 to 0.11" in message["message"] and "What to do" in message["message"]
    assert watch.returncode == 0 and printed.count("could not be sent") == printed.count("The run has failed") == 1
    assert "Step 60: failed; reward 0.1" in printed and "\x1b" not in printed
    assert SECRET not in printed and list(tmp_path.iterdir()) == [log]


def test_a_terminal_gets_the_curves_and_follows_the_log(tmp_path):
    log, (ours, theirs), shown = collapse(tmp_path / "log.csv", 45), pty.openpty(), b""
    terminal = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "50", "PYTHONUTF8": "1"}
    with start(log, stdout=theirs, env=terminal) as watch:
        try:
            for wanted in (b"Step 45: healthy", b"Failed, since step 50"):
                while wanted not in shown:
                    assert select.select([ours], [], [], 60)[0] and len(shown) < 10**7
                    shown += os.read(ours, 1 << 16)
                collapse(log)
        finally:
            watch.kill()
    os.close(ours)
    os.close(theirs)
    assert "█".encode() in shown and b"step 50 ^" in shown


def message(title, *lines, subject="run"):
    return Message(subject, title, list(lines) or ["Text."], is_alarm=True)


def test_each_service_gets_the_latest_once_and_nothing_logs_its_address(serve, caplog):
    caplog.set_level(logging.DEBUG)
    up, down, gone = serve(), serve(503), serve()
    gone.shutdown()
    gone.server_close()
    notifier = Notifier([up.address, down.address, gone.address])
    notifier.send([message("at risk")])
    notifier.send([message("failed")])
    assert [each.split(". ")[0][-1] for each in notifier.down] == ["2", "3"]
    down.status = 200
    for _ in range(4):
        notifier.send([])
    titles = [[each["title"] for each in service.taken.queue] for service in (up, down)]
    assert titles == [["GradLoc: at risk", "GradLoc: failed"], ["GradLoc: failed"]]
    assert len(notifier.down) == 1 and "127.0.0.1" not in caplog.text and SECRET not in caplog.text


def test_a_ctrl_c_that_lands_in_a_finalizer_of_apprises_is_not_lost():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    @apprise.decorators.notify(on="interrupted")
    def service(*_, **__):
        Interrupted()

    with pytest.raises(KeyboardInterrupt):
        Notifier(["interrupted://"]).send([message("failed")])


def test_a_models_text_calls_nobody_and_links_nothing_and_a_setting_can_still_be_pasted(serve):
    service, pasted = serve(), "++actor_rollout_ref.actor.optim.lr=3e-7 trainer.resume_from_path=/me@lab/global_step_8"
    written = "@everyone <!channel> ![x](https://example.invalid/a.png) <b>*bold*</b> _so_ `x` &lt; \x1b[2J\u202e"
    Notifier([service.address]).send([message("failed", written, pasted)])
    text, setting = service.taken.get_nowait()["message"].split("\n\n")
    assert setting == pasted and "everyone" in text and "example.invalid" in text
    assert [each for each in ("@", "<", "[", "://", "*", " _", "`", "&lt;", "\x1b", "\u202e") if each in text] == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "--notify", f"nothing://{SECRET}"], "Apprise does not understand"),
        (["run", "--notify", SECRET], "Apprise does not understand"),
        (["run", "--notify", "json://127.0.0.1", f"json://{SECRET}"], "unrecognized arguments: URL"),
        (["run", "--every", f"json://{SECRET}"], "invalid float"),
        ([f"json://{SECRET}"], "PATH is an address"),
        (["run", "--every", "0"], "above 0"),
    ],
)
def test_a_wrong_argument_is_refused_without_the_address(arguments, said, capsys):
    try:
        status = main(["watch", *arguments])
    except SystemExit as end:
        status = end.code
    printed = "".join(capsys.readouterr())
    assert status == 2 and said in printed and SECRET not in printed


@pytest.mark.parametrize(("steps", "statuses"), [(45, [0, 0, 0]), (60, [0, 1, 1])])
def test_explain_gives_a_status_for_a_state(tmp_path, steps, statuses):
    log = collapse(tmp_path / "log.csv", steps)
    assert [
        main(["explain", str(log), *each]) for each in ([], ["--fail-on=at_risk"], ["--fail-on=failed"])
    ] == statuses
    log.write_text("step,reward,entropy\n" + "".join(f"{n},0.9,{1 if n < 30 else 9}.0{n % 3}\n" for n in range(60)))
    assert [main(["explain", str(log), "--json", f"--fail-on={each}"]) for each in ("at_risk", "failed")] == [1, 0]
