"""A toy verl, for the cases that need several versions of a patch."""

import os
import subprocess
from pathlib import Path

import pytest

from gradloc._tools.patching import command, regenerate

LINES = "".join(f"line {number}\n" for number in range(40))


class Tree:
    def __init__(self, root, capsys):
        self.root, self.capsys = root, capsys
        for name in ("__init__.py", "a.py", "b.py", "sub/c.py"):
            self.write(f"verl/{name}", LINES)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def edit(self, name, line, text):
        self.write(name, (self.root / name).read_text().replace(f"line {line}\n", f"{text}\n"))

    def git(self, *arguments, cwd=None):
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=cwd or self.root, env=environment)

    def commit(self):
        self.git("init", "-q")
        self.git("add", "-A")
        self.git("commit", "-qm", "commit")

    def snapshot(self, *skipped):
        """Every file's bytes and every folder."""
        paths = (path for path in self.root.rglob("*") if not {".git", *skipped} & set(path.parts))
        return {str(path.relative_to(self.root)): path.is_dir() or path.read_bytes() for path in paths}

    def apply(self, *arguments):
        return self._run(command.main, arguments)

    def make(self, output, *arguments):
        return self._run(regenerate.main, ["--output", output, *arguments])

    def refuses(self, *arguments):
        """Apply, require a failure of one line that leaves the tree untouched, and return that line."""
        before = self.snapshot()
        status, text = self.apply(*arguments)
        assert status != 0 and text.startswith("error: ") and text.count("\n") == 1, text
        assert self.snapshot() == before
        return text

    def _run(self, main, arguments):
        self.capsys.readouterr()
        status = main(["--repo", str(self.root), *map(str, arguments)])
        return status, "".join(self.capsys.readouterr())


@pytest.fixture
def tree(tmp_path, capsys):
    """A stock tree with no git repository."""
    return Tree(tmp_path / "outer" / "a tree", capsys)


@pytest.fixture
def source(tmp_path, capsys):
    """A repository with edits and a new file in its working tree."""
    source = Tree(tmp_path / "source", capsys)
    source.commit()
    source.edit("verl/a.py", 5, "hook one ")
    source.edit("verl/a.py", 20, "hook two")
    source.edit("verl/sub/c.py", 5, "hook three")
    source.write("verl/new/modulé 1.py", "new\n")
    return source


@pytest.fixture
def patch(source, tmp_path):
    assert source.make(tmp_path / "one.patch")[0] == 0
    return tmp_path / "one.patch"


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).parents[2]
