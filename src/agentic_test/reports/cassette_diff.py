"""Show how the behaviour in cassettes has changed: in one pair, and summed up over many."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentic_test.api.reading import trace_of
from agentic_test.cassette.interactions import Contents
from agentic_test.dialects.conversation import Usage
from agentic_test.text import (
    counted,
    for_markdown,
    printable,
    shared_length,
    sorted_json,
    word_edits,
)

# What the agent sends. One edit changes these in the same way in many conversations.
_INPUTS = ("model", "system prompt", "tool definitions", "user")
# The summary fits one screen, and GitHub takes a comment of up to 65,536 characters.
_MAX_SHARED, _MAX_LINES_EACH, _MAX_LINE_WIDTH = 5, 6, 160
_MAX_RENAMED = 3
_KINDS = ("with other tool calls", "with another answer", "new or deleted", "with other changes")
_MAX_LINES = {False: 40, True: 150}


def _behaviour(contents: Contents | None) -> dict[str, list[str]]:
    trace = trace_of(contents or Contents([]))
    calls, usage = trace.calls, trace.usage
    prompts = {m.text: None for call in calls for m in call.messages if m.role == "system"}
    return {
        "model": list({call.model: None for call in calls}),
        "system prompt": "\n".join(prompts).splitlines(),
        "tool definitions": list(
            {sorted_json(tool): None for call in calls for tool in call.tools}
        ),
        "user": list({m.text: None for call in calls for m in call.messages if m.role == "user"}),
        "tools": [f"{call.name}({sorted_json(call.arguments)})" for call in trace.tool_calls],
        "steps": [str(trace.steps)],
        "answer": (trace.answer or "").splitlines(),
        "tokens": []
        if usage == Usage()
        else [f"{usage.input_tokens} in, {usage.output_tokens} out"],
    }


def behaviour_changes(old: Contents | None, new: Contents | None) -> dict[str, list[str]]:
    """For each aspect that changed, its removed and added lines. None is a file that is absent."""
    before, after = _behaviour(old), _behaviour(new)
    changes = {}
    for aspect, was in before.items():
        lines, now = [], after[aspect]
        for tag, i1, i2, j1, j2 in difflib.SequenceMatcher(None, was, now).get_opcodes():
            if tag != "equal":
                lines += [
                    *(f"- {line}" for line in was[i1:i2]),
                    *(f"+ {line}" for line in now[j1:j2]),
                ]
        if lines:
            changes[aspect] = lines
    return changes


def changes_text(name: str, changes: dict[str, list[str]], *, markdown: bool) -> str:
    """The result of `behaviour_changes` as text or Markdown."""
    lines = [f"### {for_markdown(name)}", ""] if markdown else [name]
    if not changes:
        return "\n".join([*lines, "No change in behaviour."])
    body = [
        printable(line).replace("\n", "\\n")
        for aspect, some in changes.items()
        for line in (f"  {aspect}:", *some)
    ]
    # No line of the body can close the fence: each starts with a sign or a known word.
    return "\n".join([*lines, *(["```diff", *body, "```"] if markdown else body)])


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
    old, new = _sides(lines)
    same = shared_length(old, new)
    start = (
        max(same - 40, 0) if len(lines) == 2 and max(len(old), len(new)) > _MAX_LINE_WIDTH else 0
    )
    kept = []
    for sign in "-+":
        texts = [line[2:] for line in lines if line[0] == sign]
        for text in texts[: _MAX_LINES_EACH // 2]:
            end = start + _MAX_LINE_WIDTH
            kept.append(f"{sign} {'...' * bool(start)}{text[start:end]}{'...' * (len(text) > end)}")
        if (more := len(texts) - _MAX_LINES_EACH // 2) > 0:
            kept.append(f"{sign} (and {counted(more, 'more line')})")
    return kept


def _shared(changed: Sequence[Changed]) -> list[tuple[str, list[Changed]]]:
    """Each change of an input that several cassettes have, with them. The widest comes first."""
    groups: dict[tuple[str, object], list[Changed]] = defaultdict(list)
    for one in changed:
        for aspect in () if one.state else _INPUTS:
            if lines := one.changes.get(aspect):
                groups[aspect, tuple(word_edits(*_sides(lines)))].append(one)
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
        return 2
    return next((n for n, name in enumerate(("tools", "answer")) if name in one.changes), 3)


def to_html(changed: Sequence[Changed], revision: str | None) -> str:
    """A page with each shared change once, and then every cassette in full."""
    from agentic_test.pages.rendering import MAX_EAGER, render  # Jinja is slow to import.

    changed, renamed = _without_renamed(changed)
    in_order = sorted(changed, key=lambda one: (bool(one.state), _rank(one)))
    return render(
        "cassette_diff.html",
        revision=revision,
        shared=_shared(changed),
        cassettes=[(one, _KINDS[_rank(one)]) for one in in_order],
        renamed=renamed,
        sides=_sides,
        lazy=len(changed) > MAX_EAGER,
    )


def summary(changed: Sequence[Changed], *, markdown: bool) -> str:
    """Each shared change once, then the cassettes whose behaviour changed, then a count."""
    changed, renamed = _without_renamed(changed)
    title = f"{counted(len(changed) + len(renamed), 'cassette')} changed."
    parts, explained = [f"**{title}**" if markdown else title], set()
    for aspect, group in _shared(changed):
        heading = f"In {counted(len(group), 'conversation')}"
        parts.append(
            changes_text(heading, {aspect: _shortened(group[0].changes[aspect])}, markdown=markdown)
        )
        explained |= {(one.name, aspect) for one in group}

    def own(one: Changed) -> dict[str, list[str]]:
        shown = (a for a in one.changes if (one.name, a) not in explained)
        hidden = (*_INPUTS, "steps", "tokens") if one.state else ()
        return {aspect: _shortened(one.changes[aspect]) for aspect in shown if aspect not in hidden}

    notable = sorted(
        (one for one in changed if one.state or own(one).keys() - {"tokens"}), key=_rank
    )
    room, listed = _MAX_LINES[markdown] - sum(part.count("\n") + 2 for part in parts), 0
    for one in notable:
        text = changes_text(one.name, own(one), markdown=markdown)
        if (room := room - text.count("\n") - 2) < 0 and listed:
            break
        parts.append(text)
        listed += 1
    left = [_rank(one) for one in notable[listed:]]
    rest = [f"{left.count(n):,} more {kind}" for n, kind in enumerate(_KINDS) if n in left]
    if len(renamed) > _MAX_RENAMED:
        rest.append(f"{len(renamed):,} renamed")
    else:
        parts += map(for_markdown if markdown else printable, renamed)
    if same := len(changed) - len(notable):
        rest.append(f"{same:,} with the same tools and answer")
    if rest:
        parts.append(f"Not shown: {', '.join(rest)}. --all shows every cassette in full.")
    return "\n\n".join(parts)
