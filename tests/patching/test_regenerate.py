import pytest

SETTINGS = """
[core]
abbrev = 12
autocrlf = true
quotePath = true
excludesFile = {folder}/ignore
attributesFile = {folder}/attributes
[diff]
noprefix = true
context = 9
algorithm = patience
external = false
suppressBlankEmpty = true
[color]
ui = always
"""


def test_bytes_do_not_depend_on_settings_and_the_repository_is_only_read(source, patch, tmp_path, monkeypatch):
    source.git("add", "verl/a.py")
    (source.root / "verl/b.py").chmod(0o755)
    (tmp_path / "ignore").write_text("new/\n")
    (tmp_path / "attributes").write_text("*.py binary\n")
    (tmp_path / ".gitconfig").write_text(SETTINGS.format(folder=tmp_path))
    source.git("config", "include.path", tmp_path / ".gitconfig")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_DIFF_OPTS", "--unified=1")

    def repository():
        return {path: path.read_bytes() for path in (source.root / ".git").rglob("*") if path.is_file()}

    before = repository()
    assert source.make(tmp_path / "two.patch")[0] == 0
    assert (tmp_path / "two.patch").read_bytes() == patch.read_bytes()
    assert repository() == before


def test_commits_crlf_and_litter_give_the_same_bytes(source, patch):
    expected = patch.read_bytes()
    source.commit()
    for path in source.root.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    source.write("verl/__pycache__/a.cpython-311.pyc", b"\0")
    source.write("logs/.gitignore", "*\n")
    for arguments in ([], ["--base", "HEAD~1", "--head", "HEAD"]):
        patch.unlink()
        assert source.make(patch, *arguments)[0] == 0
        assert patch.read_bytes() == expected


def test_unusual_files_survive(tree, source, patch):
    source.write("verl/blob.bin", bytes(range(256)))
    source.write("verl/new/__init__.py", "")
    source.write("verl/b.py", "no final newline")
    assert source.make(patch)[0] == tree.apply("--patch-file", patch)[0] == 0
    assert tree.snapshot(".gradloc") == source.snapshot()


@pytest.mark.parametrize("committed", [False, True])
def test_new_files_come_only_from_verl_and_the_rest_are_named(source, patch, committed):
    expected = patch.read_bytes()
    strays = ["data/train.jsonl", "run.sh", "verl_notes.txt", "verl/.env", "verl/a.py.orig"]
    for name in [*strays, "esc\x1b[2J", *(f"checkpoints/{step}/model.pt" for step in range(9))]:
        source.write(name, "KEY=made-up\n")
    (source.root / "latest").symlink_to("checkpoints")
    if committed:
        source.commit()
    status, text = source.make(patch, *(["--head", "HEAD"] if committed else []))
    assert status == 0 and patch.read_bytes() == expected
    taken, left_out = text.split("Left out")
    assert "verl/new/modulé 1.py (new)" in taken
    named = {line.strip() for line in left_out.splitlines()[1:]}
    assert named == {*strays, "esc [2J", "latest", "checkpoints/ (9 files)"}


def test_a_module_that_git_ignores_is_named(source, patch):
    source.write(".gitignore", "lib/\n")
    source.write("verl/lib/mine.py", "mine\n")
    assert "verl/lib/mine.py" in source.make(patch)[1].split("Left out")[1]


def on_another_base(source):
    source.commit()
    source.edit("verl/a.py", 30, "more")


@pytest.mark.parametrize(
    ("prepare", "arguments", "expected"),
    [
        (lambda source: None, ["--head", "HEAD"], "does not differ"),
        (lambda source: None, ["--base", "absent"], "not a commit"),
        (on_another_base, ["--base", "HEAD"], "would not apply"),
        (lambda source: source.write("verl/version/version", "1"), [], "cannot be patched"),
        (lambda source: (source.root / "verl/link").symlink_to("a.py"), [], "is a link"),
    ],
)
def test_a_good_patch_is_never_replaced_by_a_bad_one(source, patch, prepare, arguments, expected):
    before = patch.read_bytes(), patch.with_suffix(".patch.sha256").read_bytes()
    prepare(source)
    status, text = source.make(patch, *arguments)
    assert status != 0 and expected in text
    assert (patch.read_bytes(), patch.with_suffix(".patch.sha256").read_bytes()) == before
