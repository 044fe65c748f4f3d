"""Whatever text goes into a report stays text, in a terminal and in Markdown."""

import re

import click
from hypothesis import given, seed
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from agentic_test.pages.document import (
    Bullets,
    Detail,
    Diff,
    Heading,
    Line,
    Strong,
    Table,
    to_markdown,
    to_terminal,
)
from agentic_test.text import printable

SYNTAX = [
    *"\\`*_[]()|~$@#<>&!-+=:. \t\n\r\0\x1b\x85\x9b\u2028\u202e\ud800a1",
    *("```", "~~~", "---", "    ", "1.", "1)", "\n\n", "\r\n", "::", "::error::", "##[", "&lt;"),
    *("<script>", "<br>", "</details>", "<!--", "![a](b)", "[a]: b", "http://a.b", "www.a.b"),
    *("\x1b[31m", "[bold]"),
]
TEXTS = st.lists(st.sampled_from(SYNTAX) | st.characters(), max_size=6).map("".join)
MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])


def report(text):
    """A report with the text in each place that takes one."""
    return [
        Heading(text),
        text,
        Line([Strong("FAIL", "red"), " ", text]),
        Detail(text),
        Bullets([text, text]),
        Table(text, [text, text], [[text, text]]),
        Table(text, [], [[text, text]], folded=True),
        Diff(text, [text, text]),
    ]


def shown_text(token):
    """The text of a paragraph, heading or cell. It may have no markup but breaks and bold."""
    marks = {"strong_open": "", "strong_close": ""}
    parts = []
    for child in token.children:
        if child.type == "html_inline" and child.content == "<br>":
            parts.append("\n")
        else:
            parts.append(child.content if child.type == "text" else marks[child.type])
    return "".join(parts)


@seed(1)
@given(TEXTS.filter(lambda text: text.strip() and printable(text).strip()))
def test_markdown_shows_any_text_as_it_is_and_keeps_its_structure(text):
    written = to_markdown(report(text))
    tokens = MARKDOWN.parse(written)
    plain = MARKDOWN.parse(to_markdown(report("a")))
    assert [token.type for token in tokens] == [token.type for token in plain]
    for token, other in zip(tokens, plain, strict=True):
        if token.type == "inline":
            wanted = shown_text(other).replace("a", printable(text))
            assert shown_text(token).strip() == wanted.strip()
        elif token.type == "html_block":
            assert token.content.replace("<br>", "").count("<") == other.content.count("<")
    assert_safe_to_print(written)


@seed(1)
@given(TEXTS)
def test_a_terminal_gets_no_code_but_our_colours(text):
    written = to_terminal(report(text))
    assert re.findall("\x1b[^m]*m", written) == ["\x1b[31m", "\x1b[1m", "\x1b[0m"]
    assert_safe_to_print(click.unstyle(written))
    one_line_each = [Line([text]), Table("", [text], [[text]]), Diff(text, [text])]
    assert to_terminal(one_line_each).count("\n") == 4


def assert_safe_to_print(text):
    assert text.encode() and not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e]", text)
    assert "##[" not in text
    assert not any(line.lstrip().startswith("::") for line in text.splitlines())


def test_what_github_would_link_or_typeset_is_escaped():
    written = to_markdown(["@ann #1 http://a.b www.a.b $x$"])
    assert written == "\\@ann \\#1 http\\://a.b www\\.a.b \\$x\\$\n"


def test_a_table_is_aligned_in_a_terminal_and_left_out_if_it_has_no_rows():
    blocks = [Table("Tags", ["Tag", "N"], [["[bold]a", "1"]]), Table("Empty", ["Tag"], [])]
    assert to_terminal(blocks) == "\nTags:\nTag      N\n[bold]a  1"
    assert to_markdown(blocks) == "### Tags\n\n| Tag | N |\n| --- | --- |\n| \\[bold\\]a | 1 |\n"
