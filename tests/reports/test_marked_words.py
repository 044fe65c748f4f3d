"""Every page marks the words that changed, and no others."""

import re

from agentic_test.reports.cassette_diff import Changed, to_html


def test_words_between_two_distant_edits_are_not_struck_out():
    middle = " ".join(f"word{number}" for number in range(3000))
    lines = [f"- Dear {middle} bye", f"+ Hello {middle} <b>"]
    changed = [Changed(name, "", {"system prompt": lines}) for name in "ab"]
    page = to_html(changed, "HEAD")
    assert "In 2 conversations: system prompt" in page
    assert re.findall("<del>(.*?)</del>", page) == ["Dear", "bye"] * 3
    assert re.findall("<ins>(.*?)</ins>", page) == ["Hello", "&lt;b&gt;"] * 3
