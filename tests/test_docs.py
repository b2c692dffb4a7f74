"""The reference pages keep up with the code."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from gradloc import MicroBatch, Settings
from gradloc._cli import _COMMANDS, main

DOCS = Path(__file__).parents[1] / "docs"


def table(page):
    """For each row, the names in its first cell and those in its second."""
    rows = (line.split("|")[1:3] for line in (DOCS / page).read_text("utf-8").splitlines() if line.startswith("| `"))
    return [[re.findall(r"`([^` ]+)[^`]*`", cell) for cell in row] for row in rows]


def test_every_setting_is_listed_with_its_default():
    listed = {name: value for row in table("settings.md") for name, value in zip(*row, strict=True)}
    assert listed == {each.name: "null" if each.default is None else str(each.default) for each in fields(Settings)}


def test_every_field_of_a_micro_batch_is_listed():
    assert {name for names, _ in table("api.md") for name in names} == {each.name for each in fields(MicroBatch)}


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_command_is_listed_and_has_its_help(command, capsys):
    assert any(command in names for names, _ in table("commands.md"))
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: gradloc {command}")


def test_every_link_leads_to_its_file_and_heading():
    broken = []
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            if not target.exists() or anchor not in ("", *anchors):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
