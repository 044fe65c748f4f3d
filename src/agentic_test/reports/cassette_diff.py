"""Show how the behaviour in cassettes has changed: in one pair, and summed up over many."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentic_test.api.reading import trace_of
from agentic_test.cassette.attached import FileFinder
from agentic_test.cassette.interactions import Contents
from agentic_test.dialects.conversation import Usage
from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.pages.document import Block, Diff, Line, Strong, to_markdown, to_terminal
from agentic_test.pages.rendering import MAX_EAGER, render
from agentic_test.project.word_diff import compared
from agentic_test.text import counted, sorted_json, start_of_window, window
from agentic_test.tools.fingerprint_facts import renewals
from agentic_test.trace.tool_calls import ToolCall

_RENEWED = "fingerprints renewed without running the tool"
# One edit changes these in the same way in many conversations.
_INPUTS = ("model", "system prompt", "tool definitions", "user", "files", _RENEWED)
# The summary fits one screen, and GitHub takes a comment of up to 65,536 characters.
_TERMINAL_LINES, _MARKDOWN_LINES = 40, 150
_MAX_SHARED, _MAX_RENAMED, _MAX_LINES_A_SIDE, _MAX_WIDTH = 5, 3, 3, 160
# What the agent did and said, the most serious first. For a code agent, a reply is the action.
_OUTPUTS = {
    "tools": "with other tool calls",
    "earlier replies": "with other earlier replies",
    "answer": "with another answer",
    "commentary": "with other commentary",
}
_KINDS = (*_OUTPUTS.values(), "new or deleted", "with other changes")


def _call_line(call: ToolCall) -> str:
    line = f"{call.full_name}({sorted_json(call.arguments)})"
    if call.is_error:
        line += " failed"
    return line


def _lines_of(texts: Iterable[str]) -> list[str]:
    """The lines of several replies. Each but the first of a reply is indented."""
    indented = (without_reasoning(text).strip().replace("\n", "\n  ") for text in texts)
    return [line for text in indented for line in text.splitlines()]


def _files(contents: Contents) -> list[str]:
    """A line for each image or other file that the agent sent."""
    finder = FileFinder()
    requests = (exchange.request for exchange in contents.exchanges if not exchange.purpose)
    files = (file for request in requests for file in finder.files_in(request))
    return list({" ".join([*file.name.split(), file.summary]): None for file in files})


def _behaviour(contents: Contents | None) -> dict[str, list[str]]:
    trace = trace_of(contents or Contents([]))
    calls, usage = trace.calls, trace.usage
    messages = [message for call in calls for message in call.messages]
    prompts = {message.text: None for message in messages if message.role == "system"}
    tools, tokens = [*trace.provider_tool_calls, *trace.tool_calls], []
    if usage != Usage():
        tokens.append(f"{usage.input_tokens} in, {usage.output_tokens} out")
    return {
        "model": list({call.model: None for call in calls}),
        "system prompt": "\n".join(prompts).splitlines(),
        "tool definitions": list({sorted_json(t): None for call in calls for t in call.tools}),
        "user": list({message.text: None for message in messages if message.role == "user"}),
        "files": _files(contents or Contents([])),
        "tools": list(map(_call_line, sorted(tools, key=lambda tool: tool.step))),
        "steps": [str(trace.steps)],
        "earlier replies": _lines_of(call.text for call in calls[:-1]),
        "commentary": _lines_of(call.commentary for call in calls),
        "answer": (trace.answer or "").splitlines(),
        "tokens": tokens,
        _RENEWED: renewals(contents or Contents([])),
    }


def behaviour_changes(old: Contents | None, new: Contents | None) -> dict[str, list[str]]:
    """For each aspect that changed, its removed and added lines. None is a file that is absent."""
    before, after = _behaviour(old), _behaviour(new)
    changes = {}
    for aspect, was in before.items():
        lines, now = list[str](), after[aspect]
        for tag, i1, i2, j1, j2 in difflib.SequenceMatcher(None, was, now).get_opcodes():
            if tag != "equal":
                lines += (f"- {line}" for line in was[i1:i2])
                lines += (f"+ {line}" for line in now[j1:j2])
        if lines:
            changes[aspect] = lines
    return changes


class Changed(NamedTuple):
    """A cassette's name, whether it is "new" or "deleted", and its `behaviour_changes`."""

    name: str
    state: str
    changes: dict[str, list[str]]


def changed_of(pairs: Iterable[tuple[str, Contents | None, Contents | None]]) -> list[Changed]:
    """The changes of each pair of an old and a new cassette."""
    states = {(True, False): "new", (False, True): "deleted"}
    return [
        Changed(name, states.get((old is None, new is None), ""), behaviour_changes(old, new))
        for name, old, new in pairs
    ]


def _sides(lines: Sequence[str]) -> tuple[str, str]:
    old, new = ("\n".join(line[2:] for line in lines if line[0] == sign) for sign in "-+")
    return old, new


def _shortened(lines: Sequence[str]) -> list[str]:
    """The first few lines of each side, each cut to the part around its first difference."""
    old, new = ([line[2:] for line in lines if line[0] == sign] for sign in "-+")
    starts = [0] * _MAX_LINES_A_SIDE
    for number, (was, now) in enumerate(zip(old[:_MAX_LINES_A_SIDE], new, strict=False)):
        starts[number] = start_of_window(was, now, _MAX_WIDTH)
    kept: list[str] = []
    for sign, texts in ("-", old), ("+", new):
        for text, start in zip(texts, starts, strict=False):
            kept.append(f"{sign} {window(text, _MAX_WIDTH, start)}")
        if more := texts[_MAX_LINES_A_SIDE:]:
            kept.append(f"{sign} (and {counted(len(more), 'more line')})")
    return kept


def _shared(changed: Sequence[Changed]) -> list[tuple[str, list[Changed]]]:
    """Each change of an input that several cassettes have, with them. The widest comes first."""
    groups: dict[tuple[str, object], list[Changed]] = defaultdict(list)
    for one in changed:
        for aspect in _INPUTS:
            if not one.state and (lines := one.changes.get(aspect)):
                parts = compared(*_sides(lines))
                edits = tuple((kind, text.strip()) for kind, text in parts if kind != "same")
                groups[aspect, edits].append(one)
    shared = [(aspect, group) for (aspect, _), group in groups.items() if len(group) > 1]
    return sorted(shared, key=lambda pair: -len(pair[1]))[:_MAX_SHARED]


def _without_renamed(changed: Sequence[Changed]) -> tuple[list[Changed], list[str]]:
    """The cassettes that were not just renamed, and a line for each that was."""

    def behaviour(one: Changed, side: int) -> str:
        return sorted_json({aspect: _sides(lines)[side] for aspect, lines in one.changes.items()})

    deleted: dict[str, list[str]] = defaultdict(list)
    for one in (one for one in changed if one.state == "deleted"):
        deleted[behaviour(one, 0)].append(one.name)
    new_names = {
        names.pop(): one.name
        for one in changed
        if one.state == "new" and (names := deleted[behaviour(one, 1)])
    }
    renamed = {*new_names, *new_names.values()}
    lines = [f"Renamed: {old} to {new}" for old, new in new_names.items()]
    return [one for one in changed if one.name not in renamed], lines


def _rank(one: Changed) -> int:
    """Its place in `_KINDS`."""
    if one.state:
        return len(_OUTPUTS)
    return next((n for n, name in enumerate(_OUTPUTS) if name in one.changes), len(_KINDS) - 1)


def to_html(changed: Sequence[Changed], revision: str | None) -> str:
    """A page with each shared change once, and then every cassette in full."""
    changed, renamed = _without_renamed(changed)
    in_order = sorted(changed, key=lambda one: (bool(one.state), _rank(one)))
    return render(
        "cassette_diff.html",
        revision=revision,
        shared=_shared(changed),
        cassettes=[(one, _KINDS[_rank(one)], _rank(one) < len(_OUTPUTS)) for one in in_order],
        renamed=renamed,
        sides=_sides,
        lazy=len(changed) > MAX_EAGER,
    )


def _diff(title: str, changes: dict[str, list[str]]) -> list[Block]:
    lines = [line for aspect, some in changes.items() for line in (f"  {aspect}:", *some)]
    if not lines:
        return [Diff(title, []), "No change in behaviour.", ""]
    return [Diff(title, lines), ""]


def every_change(changed: Sequence[Changed]) -> list[Block]:
    """Every change of every cassette."""
    return [block for one in changed for block in _diff(one.name, one.changes)]


def summary(changed: Sequence[Changed], *, markdown: bool) -> list[Block]:
    """Each shared change once, then the cassettes whose behaviour changed, then a count.

    There is room for more cassettes if it will be written as `markdown`.
    """
    changed, renamed = _without_renamed(changed)
    title = f"{counted(len(changed) + len(renamed), 'cassette')} changed."
    blocks: list[Block] = [Line([Strong(title)]), ""]
    explained = set()
    for aspect, group in _shared(changed):
        lines = _shortened(group[0].changes[aspect])
        blocks += _diff(f"In {counted(len(group), 'conversation')}", {aspect: lines})
        explained |= {(one.name, aspect) for one in group}

    def own(one: Changed) -> dict[str, list[str]]:
        shown = [aspect for aspect in one.changes if (one.name, aspect) not in explained]
        if one.state:
            shown = [aspect for aspect in shown if aspect in (*_OUTPUTS, _RENEWED)]
        return {aspect: _shortened(one.changes[aspect]) for aspect in shown}

    notable = [one for one in changed if one.state or own(one).keys() - {"tokens"}]
    notable.sort(key=_rank)
    write, room = (to_markdown, _MARKDOWN_LINES) if markdown else (to_terminal, _TERMINAL_LINES)
    listed = 0
    for one in notable:
        longer = blocks + _diff(one.name, own(one))
        if listed and write(longer).count("\n") >= room:
            break
        blocks, listed = longer, listed + 1
    left = [_rank(one) for one in notable[listed:]]
    rest = [f"{left.count(n):,} more {kind}" for n, kind in enumerate(_KINDS) if n in left]
    if len(renamed) > _MAX_RENAMED:
        rest.append(f"{len(renamed):,} renamed")
    elif renamed:
        blocks += [*renamed, ""]
    if same := len(changed) - len(notable):
        rest.append(f"{same:,} with the same tools and answer")
    if rest:
        blocks += [f"Not shown: {', '.join(rest)}. --all shows every cassette in full.", ""]
    return blocks
