"""The real patch, through the real scripts, on the real verl."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from gradloc._tools.patching import PatchError, diff, released_patches, shipped_patch
from gradloc._tools.patching.copy import installed_verl, patched_copy
from gradloc._tools.patching.tree import is_patched

BARE_PYTHON = [sys.executable, "-I", "-S"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def stock(tree):
    shutil.rmtree(tree.root / "verl")
    shutil.copytree(installed_verl(), tree.root / "verl", ignore=shutil.ignore_patterns("__pycache__"))
    return tree


def test_apply_then_regenerate_gives_the_shipped_bytes(stock, checkout, tmp_path):
    stock.commit()
    stock.git("apply", "--check", shipped_patch())
    assert not is_patched(stock.root)
    run(*BARE_PYTHON, checkout / "apply_patch.py", "--repo", ".", cwd=stock.root)
    assert is_patched(stock.root)
    run("bash", checkout / "make_patch.sh", "--repo", stock.root, "--output", "gradloc.patch", cwd=tmp_path)
    for name in ("gradloc.patch", "gradloc.patch.sha256"):
        assert (tmp_path / name).read_bytes() == (checkout / "patches" / name).read_bytes()
    run(*BARE_PYTHON, checkout / "apply_patch.py", "--repo", stock.root, "--reverse")
    assert stock.git("status", "--porcelain", "--ignored") == b""


def test_the_released_patches_are_never_rewritten():
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in released_patches()}
    assert digests["0.1.0.patch"] == "766653211606657f75dc271f06030d00262e0f3b519e77b3395989ff706be5ac"
    assert digests["0.1.0+9407527.patch"] == "0360eef573ccc5e98caff53fa60b10d6d550fb05a6d8f81047b1a8137277608a"


@pytest.mark.parametrize("release", released_patches(), ids=lambda path: path.stem)
def test_a_tree_that_a_release_patched_is_upgraded_without_a_flag(stock, release, tmp_path):
    stock.commit()
    stock.git("apply", shipped_patch())
    shipped = stock.snapshot()
    # A next version that differs in every file, so that there is an upgrade even while the release is the shipped one.
    for name in diff.parse(shipped_patch().read_bytes()):
        stock.write(name, shipped[name] + b"# The next version.\n")
    following = stock.snapshot()
    assert stock.make(tmp_path / "next.patch")[0] == 0

    for arguments, expected in (([], shipped), (["--patch-file", tmp_path / "next.patch"], following)):
        stock.git("reset", "-q", "--hard")
        stock.git("clean", "-fdxq")
        stock.git("apply", release)
        stock.write("verl/.gradloc/applied.patch", release.read_bytes())  # as that release's apply_patch.py left it
        status, text = stock.apply(*arguments)
        assert status == 0 and "kept" not in text, text
        assert stock.snapshot(".gradloc") == expected


@pytest.mark.slow
@pytest.mark.parametrize("release", released_patches()[-1:], ids=lambda path: path.stem)
def test_a_tree_that_a_release_patched_refuses_to_start_until_it_is_upgraded(stock, release):
    stock.commit()
    stock.git("apply", release)
    start = [sys.executable, "-c", "from gradloc.hosts.verl_actor import TrainerHooks; TrainerHooks(None)"]
    done = subprocess.run(start, capture_output=True, text=True, timeout=300, cwd=stock.root)
    assert f"Run: gradloc apply --repo {shlex.quote(str(stock.root))}" in done.stderr


def test_the_patch_touches_only_what_wheel_and_checkout_share():
    assert all(name.startswith("verl/") for name in diff.parse(shipped_patch().read_bytes()))


def test_a_wheel_applies_the_patch_outside_the_checkout(stock, checkout, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=checkout)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", site, wheel)
    # -S hides the environment, and with it the editable checkout.
    command = [sys.executable, "-S", site / "bin/gradloc", "apply", "--repo", stock.root]
    assert run(*command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}).startswith("applied")
    assert {path.name for path in site.glob("gradloc/patches/released/*")} == {path.name for path in released_patches()}
    assert is_patched(stock.root)


def test_patched_copy(tmp_path):
    assert is_patched(patched_copy(tmp_path))
    assert not is_patched(installed_verl())
    times = {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*.py")}
    patched_copy(tmp_path)
    assert {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*.py")} == times


def test_patched_copy_spares_another_verl(tree):
    before = tree.snapshot()
    with pytest.raises(PatchError, match="not GradLoc's copy"):
        patched_copy(tree.root)
    assert tree.snapshot(".gradloc-copy.lock") == before
