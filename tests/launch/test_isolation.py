"""The guard around Ray, tried only on a server that the test itself opens on loopback."""

import contextlib
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest

from gradloc._tools.demo import isolation

needs_namespace = pytest.mark.skipif(not isolation.has_namespace(), reason="this user may not create a namespace")


def python(code, environment=None, timeout=60):
    lines = []
    status = isolation.run([sys.executable, "-c", code], environment, on_line=lines.append, timeout=timeout)
    return status, "".join(lines).split()


@needs_namespace
def test_loopback_works_inside_and_is_the_only_route():
    inside = (
        "import socket; server = socket.create_server(('127.0.0.1', 0))\n"
        "socket.create_connection(server.getsockname())\n"
        "print(len(open('/proc/net/route').readlines()[1:]))"
    )
    assert python(inside) == (0, ["0"])


@needs_namespace
def test_a_server_outside_the_namespace_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        status, words = python(f"import socket; socket.create_connection({server.getsockname()})")
    assert status == 1 and "ConnectionRefusedError:" in words


def test_the_settings_hold_without_a_namespace_whatever_the_user_has_set(monkeypatch):
    monkeypatch.setattr(isolation, "has_namespace", lambda: False)
    theirs = {"RAY_ADDRESS": "head:6379", "RAY_USAGE_STATS_ENABLED": "1", "https_proxy": "proxy", "HF_HOME": "/models"}
    theirs |= {"VLLM_HOST_IP": "node", "VLLM_NO_USAGE_STATS": "0"}
    with isolation.isolated(["true"], theirs) as (command, environment):
        home = Path(environment["HOME"])
        assert (home / "ray_bootstrap_config.yaml").is_file() and home != Path.home()
    assert command == ["true"] and not home.exists() and "https_proxy" not in environment
    wanted = {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "HF_HOME": "/models"}
    wanted |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    assert wanted.items() <= environment.items()


@pytest.mark.slow
@needs_namespace
def test_ray_takes_the_loopback_address_and_the_user_keeps_their_id():
    code = "import os, ray; print(ray.util.get_node_ip_address(), os.getuid())"
    assert python(code) == (0, ["127.0.0.1", str(os.getuid())])


def test_children_end_with_the_command():
    status, (child,) = python("import subprocess; print(subprocess.Popen(['sleep', '600']).pid); exit(3)")
    assert status == 3
    with contextlib.suppress(psutil.NoSuchProcess):  # Gone, a zombie, or already without its program.
        assert psutil.Process(int(child)).cmdline() == []


def test_a_command_that_hangs_is_ended():
    with pytest.raises(TimeoutError):
        python("import time; time.sleep(600)", timeout=0.3)
