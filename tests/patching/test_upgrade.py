"""From one version of a patch to the next: a released one goes, and a user's own lines stay."""

import shutil

import pytest


@pytest.fixture
def released(patch, monkeypatch):
    """The toy patch, as one that GradLoc has released."""
    monkeypatch.setattr("gradloc._tools.patching.tree.released_patches", lambda: [patch])
    return patch


@pytest.fixture
def second(source, tmp_path):
    def make(name="two.patch"):
        assert source.make(tmp_path / name)[0] == 0
        return tmp_path / name

    return make


def rewrite(tree, old, new):
    tree.write("verl/a.py", (tree.root / "verl/a.py").read_text().replace(old, new))


REVISIONS = {
    "hunk changed": lambda source: rewrite(source, "two", "2"),
    "hunk dropped": lambda source: rewrite(source, "hook two", "line 20"),
    "hunk added": lambda source: rewrite(source, "line 35", "hook four"),
    "file dropped": lambda source: source.git("checkout", "verl/sub/c.py"),
    "new file dropped": lambda source: source.git("clean", "-fdq"),
    "file deleted": lambda source: source.git("rm", "-q", "verl/b.py"),
}


@pytest.mark.parametrize("receipt", [True, False], ids=["receipt", "no receipt"])
@pytest.mark.parametrize("revision", REVISIONS)
def test_a_released_patch_is_upgraded_without_a_flag(tree, source, released, second, revision, receipt):
    stock = tree.snapshot()
    tree.apply("--patch-file", released)
    if not receipt:
        shutil.rmtree(tree.root / "verl/.gradloc")
    REVISIONS[revision](source)
    assert tree.apply("--patch-file", second())[0] == 0
    assert tree.snapshot(".gradloc") == source.snapshot()
    assert tree.apply("--patch-file", second(), "--reverse")[0] == 0
    assert tree.snapshot() == stock


@pytest.mark.parametrize("revision", ["hunk changed", "hunk dropped", "hunk added"])
def test_upgrade_of_an_edited_tree_needs_force(tree, source, released, second, revision):
    tree.apply("--patch-file", released)
    tree.edit("verl/a.py", 12, "mine")
    REVISIONS[revision](source)
    two = second()
    assert "--force" in tree.refuses("--patch-file", two)
    assert tree.apply("--patch-file", two, "--force")[1].startswith("upgraded")
    assert tree.apply("--patch-file", two)[1].startswith("already applied")
    source.edit("verl/a.py", 12, "mine")
    assert tree.snapshot(".gradloc") == source.snapshot()


OWN_EDITS = {
    "in a patched file": lambda source: source.edit("verl/a.py", 35, "mine"),
    "in another file": lambda source: source.edit("verl/b.py", 35, "mine"),
    "a new file": lambda source: source.write("verl/mine.py", "mine\n"),
    "a binary file": lambda source: source.write("verl/mine.bin", b"\0mine"),
    "a removed line": lambda source: rewrite(source, "line 35\n", ""),
    "a copy of a hook": lambda source: rewrite(source, "line 35\n", "line 35\nhook two\n"),
}


@pytest.mark.parametrize("edit", OWN_EDITS)
def test_the_lines_of_a_users_own_patch_go_only_on_request(tree, source, released, second, edit):
    as_released = source.snapshot()
    OWN_EDITS[edit](source)
    tree.apply("--patch-file", second())
    for flags in ([], ["--force"]):
        status, text = tree.apply("--patch-file", released, *flags)
        assert status == 0 and text.startswith("already applied") and "your own patch made to verl/" in text
        assert tree.snapshot(".gradloc") == source.snapshot()
    assert tree.apply("--patch-file", released, "--discard-previous")[0] == 0
    assert tree.snapshot(".gradloc") == as_released


def test_reverse_and_upgrade_keep_the_lines_of_a_users_own_patch(tree, source, released, second):
    stock = (tree.root / "verl/a.py").read_text()
    source.edit("verl/a.py", 35, "mine")
    own = second("own.patch")
    rewrite(source, "mine", "line 35")
    rewrite(source, "two", "2")
    tree.apply("--patch-file", own)
    message = tree.refuses("--patch-file", second())
    assert "--force to keep" in message and "--discard-previous to lose" in message
    assert tree.apply("--patch-file", second(), "--force")[0] == 0
    assert {"mine", "hook 2"} < set((tree.root / "verl/a.py").read_text().splitlines())

    source.apply("--patch-file", second(), "--reverse")
    source.apply("--patch-file", own)
    assert source.apply("--patch-file", released, "--reverse")[0] == 0
    assert (source.root / "verl/a.py").read_text() == stock.replace("line 35", "mine")


@pytest.mark.parametrize("flags", [[], ["--force"], ["--reverse"]])
def test_an_own_patch_that_changed_a_hook_is_refused_with_the_flag_that_works(tree, source, released, second, flags):
    rewrite(source, "hook two", "my hook")
    tree.apply("--patch-file", second())
    message = tree.refuses("--patch-file", released, *flags)
    assert "pass --discard-previous" in message and "--force" not in message
    assert tree.apply("--patch-file", released, *flags, "--discard-previous")[0] == 0
    assert "my hook" not in (tree.root / "verl/a.py").read_text()


def test_an_own_patch_that_only_grows_needs_no_flag(tree, source, patch, second):
    tree.apply("--patch-file", patch)
    source.edit("verl/a.py", 35, "more")
    assert tree.apply("--patch-file", second())[1].startswith("upgraded")
    assert tree.snapshot(".gradloc") == source.snapshot()
