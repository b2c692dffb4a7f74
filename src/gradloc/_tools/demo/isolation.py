"""Run a command that starts Ray or torch.distributed so that it talks to this machine alone.

Left to itself Ray asks cloud metadata services where it runs, even with usage statistics off, finds its own address
by routing to a public one, and listens on that address. vLLM finds its address in the same way, and sends usage
statistics. Settings stop this everywhere. On Linux, an empty network namespace also stops whatever they miss. Download
models first.

    status = isolation.run(["gradloc", "launch", ...], on_line=print, timeout=300)

This file is also the script that enters the namespace, so it imports only the standard library.
"""

import contextlib
import ctypes
import fcntl
import functools
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
_ENTER = (sys.executable, "-I", "-S", os.path.abspath(__file__))
_SETTINGS = {
    "RAY_ADDRESS": "local",  # Never join a cluster that is already running.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "offline",
}


@functools.cache
def has_namespace() -> bool:
    """Whether this user may create a network namespace. A child tries, because entering one cannot be undone."""
    return sys.platform == "linux" and subprocess.run([*_ENTER, "true"], capture_output=True).returncode == 0


@contextlib.contextmanager
def isolated(
    command: Sequence[str], environment: Mapping[str, str] | None = None
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Yield the command and the whole environment to start it with. `environment` adds to this process's."""
    inherited = {**os.environ, **(environment or {})}
    kept = {name: value for name, value in inherited.items() if not name.lower().endswith("_proxy")}
    real_home = Path.home()
    cache = kept.setdefault("XDG_CACHE_HOME", str(real_home / ".cache"))
    kept.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    kept.setdefault("PYTHONUSERBASE", str(real_home / ".local"))
    kept.setdefault("PYENV_ROOT", str(real_home / ".pyenv"))
    # Ray's sockets lie under RAY_TMPDIR, and their paths may have about 100 characters.
    short = None if len(tempfile.gettempdir()) < 20 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="gl", dir=short, ignore_cleanup_errors=True) as home:
        # Ray asks the metadata services only if the home folder has no such file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield [*(_ENTER if has_namespace() else ()), *command], kept | _SETTINGS | {"HOME": home, "RAY_TMPDIR": home}


def run(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    *,
    on_line: Callable[[str], object],
    timeout: float,
) -> int:
    """Run `command` isolated, pass on each line that it prints, and return its status. Its process group ends with it.

    Raises:
        TimeoutError: if it had to be ended after `timeout` seconds.
    """
    with isolated(command, environment) as (wrapped, variables):
        process = subprocess.Popen(
            wrapped,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        late = threading.Event()

        def end_group() -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

        def supervise() -> None:
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                late.set()
            end_group()  # A child that outlived the command would hold the pipe open.

        supervisor = threading.Thread(target=supervise, daemon=True)
        supervisor.start()
        with process:
            try:
                for line in process.stdout or ():
                    on_line(line)
                supervisor.join()
            finally:
                end_group()
        if late.is_set():
            raise TimeoutError(f"it did not finish in {timeout:g} seconds")
        return process.returncode


def _enter_namespace() -> None:
    unshare, user, group = ctypes.CDLL(None, use_errno=True).unshare, os.geteuid(), os.getegid()
    if unshare(_CLONE_NEWNET):
        # Without privileges it takes a user namespace too. The user keeps their own id in it.
        if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot create a network namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


if __name__ == "__main__":
    _enter_namespace()
    os.execvp(sys.argv[1], sys.argv[1:])
