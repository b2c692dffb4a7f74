import os

import pytest

from gradloc._tools.patching import files


def test_check_apply_again_and_reverse(tree, source, patch):
    stock = tree.snapshot()
    assert tree.apply("--patch-file", patch, "--check")[1].startswith("can be applied: 3 files")
    assert tree.snapshot() == stock
    assert tree.apply("--patch-file", patch)[0] == 0
    assert tree.snapshot(".gradloc") == source.snapshot()
    status, text = tree.apply("--patch-file", patch)
    assert status == 0 and "already applied" in text
    for _ in range(2):
        assert tree.apply("--patch-file", patch, "--reverse")[0] == 0
        assert tree.snapshot() == stock


def test_inside_another_repository_with_strict_settings(tree, source, patch, tmp_path, monkeypatch):
    tree.git("init", "-q", cwd=tree.root.parent)
    (tmp_path / "settings").write_text("[apply]\nwhitespace = fix\n[core]\nautocrlf = true\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "settings"))
    monkeypatch.setenv("GIT_DIR", str(tree.root.parent / ".git"))
    monkeypatch.setattr("tempfile.tempdir", str(tree.root.parent))
    monkeypatch.chdir(tree.root.parent)
    status, text = tree.apply("--repo", "a tree/verl", "--patch-file", "../one.patch")
    assert status == 0, text
    assert tree.snapshot(".gradloc") == source.snapshot()
    assert b".gradloc" not in tree.git("status", "--porcelain", "--untracked-files=all")


def test_crlf_checkout_keeps_its_line_ends(tree, source, patch):
    for path in tree.root.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    stock = tree.snapshot()
    assert tree.apply("--patch-file", patch)[0] == 0
    assert tree.snapshot()["verl/a.py"] == source.snapshot()["verl/a.py"].replace(b"\n", b"\r\n")
    assert "already applied" in tree.apply("--patch-file", patch)[1]
    assert tree.apply("--patch-file", patch, "--reverse")[0] == 0
    assert tree.snapshot() == stock


def test_modes_stay_and_linked_caches_are_not_written_through(tree, patch, tmp_path):
    (tree.root / "verl/a.py").chmod(0o750)
    os.link(tree.root / "verl/a.py", tmp_path / "hard")
    (tree.root / "verl/sub/c.py").rename(tmp_path / "soft")
    (tree.root / "verl/sub/c.py").symlink_to(tmp_path / "soft")
    assert tree.apply("--patch-file", patch)[0] == 0
    assert (tree.root / "verl/a.py").stat().st_mode & 0o777 == 0o750
    assert "hook" not in (tmp_path / "hard").read_text() + (tmp_path / "soft").read_text()


def test_force_keeps_edits_and_skips_nothing_else(tree, patch):
    tree.edit("verl/sub/c.py", 35, "mine")
    mine = tree.snapshot()
    assert "verl/sub/c.py differs from the base" in tree.refuses("--patch-file", patch)
    assert "mismatch" in tree.refuses("--patch-file", patch, "--force", "--patch-sha256", "0" * 64)
    assert tree.apply("--patch-file", patch, "--force")[0] == 0
    assert {"mine", "hook three"} < set((tree.root / "verl/sub/c.py").read_text().splitlines())
    assert "already applied" in tree.apply("--patch-file", patch)[1]
    assert tree.apply("--patch-file", patch, "--reverse")[0] == 0
    assert tree.snapshot() == mine


@pytest.mark.parametrize("flags", [[], ["--force"], ["--check"], ["--reverse"]])
def test_a_conflict_in_the_last_file_changes_nothing(tree, patch, flags):
    tree.edit("verl/sub/c.py", 5, "mine")
    assert "verl/sub/c.py" in tree.refuses("--patch-file", patch, *flags)


@pytest.mark.parametrize("spoil", [lambda path: path.write_text("mine\n"), os.remove])
def test_force_is_not_advised_where_a_later_file_would_refuse_it(tree, patch, spoil):
    tree.edit("verl/a.py", 35, "mine")
    assert "--force" in tree.refuses("--patch-file", patch)
    spoil(tree.root / "verl/sub/c.py")
    message = tree.refuses("--patch-file", patch)
    assert "verl/sub/c.py" in message and "--force" not in message and "--discard" not in message


def test_a_file_in_the_way_is_not_overwritten(tree, patch):
    tree.write("verl/new/modulé 1.py", "mine\n")
    assert "modulé 1.py" in tree.refuses("--patch-file", patch, "--force")


@pytest.mark.parametrize("failing", range(5))
def test_a_failed_write_is_rolled_back(tree, patch, monkeypatch, failing):
    calls, replace = iter(range(100)), os.replace

    def flaky(*paths):
        if next(calls) == failing:
            raise OSError("the disk is full")
        replace(*paths)

    monkeypatch.setattr(files.os, "replace", flaky)
    assert "the disk is full" in tree.refuses("--patch-file", patch)


def test_the_tree_that_a_new_version_was_made_from_already_holds_it(source, patch, tmp_path):
    source.apply("--patch-file", patch)
    source.edit("verl/a.py", 35, "more")
    source.make(tmp_path / "two.patch")
    assert "already applied" in source.apply("--patch-file", tmp_path / "two.patch")[1]


def test_reinstalled_verl_is_patched_again(tree, source, patch):
    stock = tree.snapshot()
    tree.apply("--patch-file", patch)
    for name in ("verl/a.py", "verl/sub/c.py"):
        tree.write(name, stock[name])
    assert tree.apply("--patch-file", patch)[1].startswith("applied")
    assert tree.snapshot(".gradloc") == source.snapshot()


def test_newer_verl_is_sent_to_the_plugin(tree):
    tree.write("verl/version/version", "0.9.1\n")
    assert "use the plugin" in tree.refuses("--force")
    tree.write("verl/version/version", "0.6.1\n")
    assert "restore verl 0.7.0" in tree.refuses()


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda text: b"", "empty"),
        (lambda text: b"<html>Sign in</html>", "not a git diff"),
        (lambda text: text[:-20], "damaged"),
        (lambda text: text.replace(b"hook two", b"other"), "promises"),
        (lambda text: text.decode().encode("utf-16"), "not a git diff in UTF-8"),
        (lambda text: text.replace(b"\n", b" \n"), "spaces or line ends were changed"),
        (lambda text: b" " + text, "only 2 of its 3 files"),
        (lambda text: text.replace(b"diff --git a/verl/new", b"\xef\xbb\xbfdiff --git a/verl/new"), "2 of its 3"),
        (lambda text: text + b"--- /dev/null\n+++ b/verl/d.py\n@@ -0,0 +1 @@\n+d\n", "only 3 of its 4 files"),
        (lambda text: b" diff --git a/verl/e b/verl/e\nindex 0000000..e69de29\n" + text, "only 3 of its 4 files"),
        (lambda text: text + text, "twice"),
        (lambda text: text.replace(b"verl/new", b"../new"), "not a file of the verl tree"),
        (lambda text: text.replace(b"new file mode 100644", b"new file mode 120000"), "plain files"),
    ],
)
def test_bad_patches(tree, patch, spoil, expected):
    patch.write_bytes(spoil(patch.read_bytes()))
    assert expected in tree.refuses("--patch-file", patch, "--no-verify")


def test_missing_things(tree, patch, tmp_path, monkeypatch):
    assert "is not a folder" in tree.refuses("--repo", tmp_path / "absent")
    assert "holds no verl" in tree.refuses("--repo", tmp_path)
    assert "absent.patch" in tree.refuses("--patch-file", tmp_path / "absent.patch")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "git is not on PATH" in tree.refuses("--patch-file", patch)
