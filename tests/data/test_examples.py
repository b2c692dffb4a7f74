"""The file behind `blame_wanted`, as people save it."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from gradloc import Settings
from gradloc.hosts._examples import read_files

EXAMPLES = [("What is 007 + 1?", "008"), ("Größe; oder?", "Zwei\nZeilen, mit Komma")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in EXAMPLES]
TEXTS = {
    "a.jsonl": ("\n".join(map(json.dumps, ROWS)) + "\n\n", "utf-8"),
    "a.json": (json.dumps([{"question": each, "answer": "8", "solution": text} for each, text in EXAMPLES]), "utf-16"),
    "a.csv": ('Prompt;Response\r\nWhat is 007 + 1?;008\r\n"Größe; oder?";"Zwei\nZeilen, mit Komma"\r\n', "utf-8-sig"),
}


def read(path):
    return read_files(Settings(blame_every=1, blame_wanted=path))["wanted"]


@pytest.mark.parametrize("name", [*TEXTS, "a.parquet"])
def test_every_format_gives_the_same_examples(tmp_path, name):
    if name in TEXTS:
        (tmp_path / name).write_bytes(TEXTS[name][0].encode(TEXTS[name][1]))
    else:
        parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    assert read(tmp_path / name) == EXAMPLES


def test_a_chat_ends_in_its_response(tmp_path):
    chat, reply = [{"role": "system", "content": "Think."}, {"role": "user", "content": "Hi"}], "Hello"
    last = [{"role": "assistant", "content": reply}]
    rows = [{"messages": chat + last}, {"prompt": chat, "completion": last}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read(tmp_path / "a.jsonl") == [(chat, reply)] * 2


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "is not a file"),
        ("", "has no rows"),
        ('{"prompt": "a", "response": "b"}\n{"prompt": "c"}\n', "line 2: it needs a prompt"),
        ('{"prompt": "a", "response": ["b", "c"]}\n', "one response as text"),
        ('{"prompt": "a", "response": "b"}\n{"prompt": \n', "line 2"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_place(tmp_path, text, said):
    if text is not None:
        (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(ValueError, match=f"cannot use blame_wanted: .*{said}"):
        read(tmp_path / "a.jsonl")
