"""Reading a message's images and files, from code and from a dataset's cells."""

import json
import os
from pathlib import Path

import pytest
from support.command import write

from agentic_test import EvalCheck, EvalSuite, load_cases
from agentic_test.errors import InputError
from agentic_test.evals import attachments
from agentic_test.evals.attachments import Attachment
from agentic_test.evals.messages import Approval, Resume, read_said, text_of_said

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
CHECKS = [EvalCheck.succeeded()]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write(tmp_path / "outside.txt", "private")
    write(tmp_path / "app/pyproject.toml", "")
    monkeypatch.chdir(tmp_path / "app")
    write("data/notes.txt", "Notes")
    write(".env", "A=1")
    Path("data/a.png").write_bytes(PNG)


@pytest.mark.parametrize(
    "name, data, media_type",
    [
        ("misnamed.jpg", PNG, "image/png"),
        ("a", b"\xff\xd8\xff\xe0", "image/jpeg"),
        ("a", b"RIFF\n\0\0\0WEBP", "image/webp"),
        ("a.bin", b"%PDF-1.7", "application/pdf"),
        ("A.CSV", b"a,b", "text/csv"),
        ("a.py", b"BMW = 1", "text/plain"),
        ("a.png", b"\xfe\xfe", "application/octet-stream"),
    ],
)
def test_the_media_type_depends_only_on_the_file(name, data, media_type):
    Path(name).write_bytes(data)
    assert Attachment.read(name) == Attachment(name, media_type, data)


def test_each_kind_of_message():
    said = read_said({"text": "Hi", "images": "a.png", "files": ["notes.txt"]}, Path("data"))
    assert text_of_said(said) == "Hi (image: a.png) (file: notes.txt)"
    assert text_of_said(read_said({"images": r"data\a.png"}, Path())) == "(image: a.png)"
    assert read_said({"approve": False}, Path()) == Approval(False)
    assert read_said({"resume": None}, Path()) == Resume(None)
    assert read_said({"files": Path("../outside.txt")}, Path()).attachments[0].data == b"private"


@pytest.mark.parametrize(
    "value, words",
    [
        ({"images": "data/b.png"}, "cannot read data.b.png"),
        ({"files": "data"}, "is a folder"),
        ({"files": "pyproject.toml"}, "is empty"),
        ({"images": "lfs.png"}, "Git LFS pointer"),
        ({"images": "data/notes.txt"}, "is not an image"),
        ({"images": "https://example.invalid/a.png"}, "is a URL"),
        ({"images": "data:image/png;base64,AAAA"}, "is a URL"),
        ({"files": "large.txt"}, "over the limit of 20 MB"),
        ({"files": "../outside.txt"}, "outside the project"),
        ({"files": "~/notes.txt"}, "outside the project"),
        ({"files": "data/../.env"}, "hidden"),
        ({"files": "a\0"}, "not the path"),
        ({"files": [1]}, "a path or a list"),
        ({"image": "data/a.png"}, "images"),
        ({"text": 1}, "must be a text"),
        ({"text": " ", "images": []}, "needs a text"),
        ({"approve": "yes"}, "true or false"),
        ({"approve": True, "text": "Go"}, "by itself"),
        (["Hi"], "a text or a mapping"),
    ],
)
def test_what_is_refused(value, words):
    write("lfs.png", "version https://git-lfs.github.com/spec/v1\n")
    write("large.txt", "")
    os.truncate("large.txt", attachments.MAX_SIZE + 1)
    with pytest.raises(ValueError, match=words):
        read_said(value, Path())


@pytest.mark.skipif(os.name == "nt", reason="It needs symbolic links.")
@pytest.mark.parametrize("target, words", [("../outside.txt", "outside"), (".env", "hidden")])
def test_a_link_is_judged_by_its_target(target, words):
    Path("link.txt").symlink_to(target)
    with pytest.raises(ValueError, match=words):
        read_said({"files": "link.txt"}, Path())


def cases_of(*rows, message=None, **options):
    write("data/rows.jsonl", "\n".join(map(json.dumps, rows)))
    message = message or {"text": "{{question}}", "files": "{{photo}}"}
    return load_cases("data/rows.jsonl", message, CHECKS, **options)


def test_a_cell_names_files_from_the_folder_of_its_dataset():
    cells = ["a.png", ["a.png", "notes.txt"], '["a.png"]', None]
    rows = [{"question": f"Q{n}", "photo": cell} for n, cell in enumerate(cells)]
    said = [case.steps[0] for case in cases_of(*rows, {"photo": "a.png"})]
    assert list(map(text_of_said, said)) == [
        "Q0 (image: a.png)",
        "Q1 (image: a.png) (file: notes.txt)",
        "Q2 (image: a.png)",
        "Q3",
        "(image: a.png)",
    ]
    assert len({id(one.attachments[0]) for one in said if one.attachments}) == 1


@pytest.mark.parametrize(
    "message", [None, {"files": "./{{photo}}"}, lambda row: {"files": row["photo"]}]
)
@pytest.mark.parametrize("cell", ["../../outside.txt", "../.env", "none.png"])
def test_a_cell_cannot_reach_a_private_file(message, cell):
    with pytest.raises(InputError, match=r"rows.jsonl, line 1: .*(outside the|hidden|cannot read)"):
        cases_of({"question": "Q", "photo": cell}, message=message)


@pytest.mark.parametrize("message", ["question", lambda row: row["question"]])
def test_a_cell_cannot_be_more_than_the_text_of_a_message(message):
    with pytest.raises(InputError, match="must be text"):
        cases_of({"question": {"files": "notes.txt"}}, message=message)


def test_a_history_comes_from_a_cell():
    earlier = [{"role": "user", "content": "Hi {{x}}"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"question": "Q", "chat": cell} for cell in (earlier, json.dumps(earlier), None)]
    cases = cases_of(*rows, message="question", history="{{chat}}")
    contents = [[message.content for message in case.history] for case in cases]
    assert contents == [["Hi {{x}}", "Hello"], ["Hi {{x}}", "Hello"], []]
    with pytest.raises(InputError, match='line 1: in the column "chat", a history must be'):
        cases_of({"question": "Q", "chat": "Hi"}, message="question", history="chat")


@pytest.mark.parametrize("column", ["__expected", "__expected2"])
def test_a_dataset_with_the_assertions_of_promptfoo_points_to_the_guide(column):
    write("rows.csv", f"input,{column}\nHi,contains: Hello\n")
    with pytest.raises(InputError, match=r"moving-from-promptfoo-or-deepeval\.md"):
        load_cases("rows.csv", checks=CHECKS)


@pytest.mark.parametrize(
    "wrap", [lambda ban: ban.in_last_turn(), lambda ban: EvalCheck.any_of(ban, ban).required()]
)
def test_each_item_of_a_cell_is_banned_inside_another_check(wrap):
    write("rows.jsonl", json.dumps({"input": "Take the cash", "banned": '["card", "cash"]'}))
    cases = load_cases("rows.jsonl", checks=lambda row: [wrap(~EvalCheck.contains(row["banned"]))])
    assert EvalSuite("s", cases).run(lambda message: message).pass_rate == 0
