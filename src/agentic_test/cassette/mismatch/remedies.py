"""Write the `mask=`, `ignore=` or `run_tools=` that gets past a value which is new on each run.

A mask is offered only after it has been tried on the two requests, and has made them match.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from agentic_test import masks
from agentic_test.cassette.interactions import AnyRequest
from agentic_test.cassette.matching.keys import MASKED, Matcher
from agentic_test.cassette.matching.tolerant import fits
from agentic_test.cassette.mismatch.differences import Change, json_path, value_at
from agentic_test.cassette.options import Options
from agentic_test.json_paths import compile_path
from agentic_test.redaction.credentials import REDACTED
from agentic_test.redaction.redactor import Redactor

Pattern = re.Pattern[str]

_READY_MASKS = {"DATES": "a date", "UUIDS": "a UUID", "TMP_PATHS": "a temporary path"}
# A request that needs more masks than this has changed in earnest.
_MOST_MASKS = 8
# A word, or what stands between two. In JSON text an escaped line end is not part of a word.
_TOKEN = re.compile(r"""\\[nrt]|(?:\[REDACTED]|[^\s"'`\\,;&|<>(){}\[\]])+|\s+|.""")
_NUMBER = r"\d+(?:\.\d+)?"
_PUNCTUATION = re.compile(r"([=:/#.?@_-])")
_ALPHABETS = ("[0-9a-f]", r"[\w-]", r"[\w+/=.:@-]", r"\S")
_UNPRONOUNCEABLE = re.compile(r"[a-z][A-Z].*[a-z][A-Z]|[b-df-hj-np-tv-xz]{5}")
_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x", re.ASCII: "a"}


def _literal(text: str) -> str:
    """A pattern for a text with any numbers in it. It can stand between single quotes."""
    escaped = re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", re.sub(_NUMBER, "0", text))
    escaped = re.sub(r"\s{2,}|[^\S ]", r"\\s+", escaped)
    return re.sub(r"['\x00-\x1f\x7f-\x9f\ud800-\udfff]", ".", escaped).replace("0", _NUMBER)


def _looks_generated(old: str, new: str) -> bool:
    """Whether two words may come from a clock, a counter or chance, and not from an edit."""
    if all(re.search(r"\d", word) for word in (old, new)):
        return True
    if min(len(old), len(new)) < 6:
        return False
    if re.search(r"\d", old + new) or any(map(_UNPRONOUNCEABLE.search, (old, new))):
        return True
    return len(old) == len(new) >= 8


def _pattern_of_word(old: str, new: str) -> str:
    """A pattern for two forms of a word, and for the forms that later runs will give it."""
    if _literal(old) == _literal(new):
        return _literal(old)
    ours, theirs = _PUNCTUATION.split(old), _PUNCTUATION.split(new)
    start = end = ""
    while min(len(ours), len(theirs)) > 2 and ours[:2] == theirs[:2]:
        start += "".join(ours[:2])
        del ours[:2], theirs[:2]
    while min(len(ours), len(theirs)) > 2 and ours[-2:] == theirs[-2:]:
        end = "".join(ours[-2:]) + end
        del ours[-2:], theirs[-2:]
    seen = "".join(ours + theirs)
    alphabet = next(one for one in _ALPHABETS if re.fullmatch(f"{one}*", seen))
    if alphabet == r"[\w-]" and len(seen) > 30 and seen != seen.lower() and "-" not in seen:
        alphabet = r"[\w+/=-]"  # It may be base64.
    return f"{_literal(start)}{alphabet}+{_literal(end)}"


def _changed_word(old: list[str], new: list[str]) -> tuple[int, str] | None:
    """The position in `old` of the first word that was replaced, and its replacement."""
    for position, (was, now) in enumerate(zip(old, new, strict=False)):
        if was != now and REDACTED not in was:
            return position, now
    return None


def _candidates(old: str, new: str) -> Iterator[str]:
    """Patterns for the first value that differs in two texts, with more and more text around it."""
    tokens = _TOKEN.findall(old)
    if not (changed := _changed_word(tokens, _TOKEN.findall(new))):
        return
    position, other = changed
    if tokens[position].isspace() and other.isspace():  # The next value may be in a padded column.
        yield _literal("".join(tokens[max(position - 1, 0) : position])) + rf"\s+{_NUMBER}"
        return
    if not _looks_generated(tokens[position], other):
        return
    word = _pattern_of_word(tokens[position], other)
    if re.match(r"[A-Za-z]{2}", word):  # It brings its own label, as in `pid=12`.
        yield word
    starts = [n for n in range(position) if re.search(r"[^\W\d]", tokens[n])]
    for start in reversed(starts[-3:]):
        yield _literal("".join(tokens[start:position])) + word
    before = _literal("".join(tokens[:position]))
    if not starts:
        after = _literal("".join(tokens[position + 1 : position + 3]))
        yield f"^{before}{word}{after or '$'}"
        yield f"^{before}{word.replace(']+', f']{{{len(other)}}}')}{after or '$'}"


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)


def _hidden_by(mask: Pattern, texts: Sequence[str]) -> list[str]:
    return [found[0] for text in texts for found in mask.finditer(text)]


class _Search:
    """Finds masks one by one for the pairs of texts that differ in two requests."""

    def __init__(self, pairs: list[tuple[str, str]], unchanged: set[str]) -> None:
        self._pairs, self._unchanged = pairs, list(unchanged)
        self.masks: list[Pattern] = []

    def _use_if_it_helps(self, mask: Pattern) -> bool:
        if all(_hidden_by(mask, [old]) == _hidden_by(mask, [new]) for old, new in self._pairs):
            return False
        self.masks.append(mask)
        self._pairs = [(mask.sub(MASKED, old), mask.sub(MASKED, new)) for old, new in self._pairs]
        return True

    def _constants_hidden(self, mask: Pattern) -> int:
        """How many texts a mask would hide that are the same in both requests."""
        old, new = (set(_hidden_by(mask, side)) for side in zip(*self._pairs, strict=True))
        return len(old & new) + len(_hidden_by(mask, self._unchanged))

    def run(self) -> list[Pattern]:
        for name in ("TMP_PATHS", "UUIDS", "DATES"):  # A path may hold the others.
            self._use_if_it_helps(getattr(masks, name))
        while len(self.masks) < _MOST_MASKS:
            found = (map(re.compile, _candidates(*pair)) for pair in self._pairs)
            candidates = next(filter(None, map(list, found)), [])
            if not any(map(self._use_if_it_helps, sorted(candidates, key=self._constants_hidden))):
                break
        return self.masks


def _written(mask: Pattern, redactor: Redactor, ready: str) -> str:
    """A mask as it is written in Python or in TOML. `ready` is the format of a ready one's name."""
    for name in _READY_MASKS:
        if mask == getattr(masks, name):
            return ready.format(name)
    source = mask.pattern
    if any(redactor.text(form) != form for form in (source, source.replace("\\", ""))):
        return "..."  # The user's own mask names a secret.
    flags = "".join(letter for flag, letter in _FLAGS.items() if mask.flags & flag)
    if flags and not re.match(r"\(\?[aimsx]+\)", source):
        source = f"(?{flags}){source}"
    if "'" in source or not source.isprintable():
        return json.dumps(source, ensure_ascii=False)
    if ready.startswith("masks."):
        return f"r'{source}'"
    return f"'{source}'"


def _may_be_ignored(change: Change, request: AnyRequest, old: Any, new: Any) -> bool:
    """Whether it is a number in the user's data. No mask applies to those."""
    if not all(type(value) in (int, float) for value in (old, new)):
        return False
    route = request.route
    return not route.generates or change.new[0] in (route.dialect.history_field, "seed")


def mask_advice(
    matcher: Matcher,
    recorded: AnyRequest,
    actual: AnyRequest,
    found: Sequence[Change],
    redactor: Redactor,
) -> str | None:
    """The arguments that make two requests match, if they differ only in generated values."""
    if any(change.kind != "changed" or change.new == ("model",) for change in found):
        return None
    forms = [matcher.normal_form(request) for request in (recorded, actual)]
    old_key, new_key = matcher.key(recorded), matcher.key(actual)
    pairs = [(old_key.operation, new_key.operation), (old_key.query, new_key.query)]
    paths: dict[str, None] = {}
    for change in found:
        old, new = value_at(forms[0], change.old), value_at(forms[1], change.new)
        if isinstance(old, str) and isinstance(new, str):
            pairs.append((old, new))
        elif _may_be_ignored(change, actual, old, new):
            paths[re.sub(r"\[\d+\]", "[*]", json_path(change.new))] = None
    unchanged = set(_texts_in(forms[0])) & set(_texts_in(forms[1]))
    needed = _Search(pairs, unchanged).run()
    options = matcher.options._replace(
        masks=(*matcher.options.masks, *needed),
        ignore=(*matcher.options.ignore, *map(compile_path, paths)),
    )
    keys = map(Matcher(options).key_of_meaning, (recorded, actual))
    if not (needed or paths) or not fits(*keys):
        return None
    # An argument replaces the setting, so it must repeat what is in use.
    arguments, settings = [], []
    if needed:
        in_python = (_written(mask, redactor, "masks.{}") for mask in options.masks)
        arguments.append(f"mask=[{', '.join(in_python)}]")
        in_toml = (_written(mask, redactor, '"{}"') for mask in options.masks)
        settings.append(f"mask = [{', '.join(in_toml)}]")
    if paths:
        ignored = json.dumps([*map(str, matcher.options.ignore), *paths], ensure_ascii=False)
        arguments.append(f"ignore={ignored}")
        settings.append(f"ignore = {ignored}")
    kinds = [kind for name, kind in _READY_MASKS.items() if getattr(masks, name) in needed]
    opening = "If this value is new on each run, recording again cannot help."
    if len(kinds) == len(needed) and not paths:
        opening = f"Only {' and '.join(kinds)} changed."
    lines = [f"{opening} Make it constant in the test, or pass {', '.join(arguments)}."]
    if kinds:
        lines.append("That needs: from agentic_test import masks")
    return "\n".join([*lines, f"In the settings, that is: {' and '.join(settings)}"])


def run_tools_advice(tools: Sequence[str], options: Options, *, has_mask: bool) -> str:
    """How to hand the agent the recorded results of tools whose own results vary."""
    entries = json.dumps(list(dict.fromkeys([*options.run_tools, *tools])), ensure_ascii=False)
    opening = "If the tool's result differs on each run, record again with"
    if has_mask:
        opening = "Or record again with"
    return (
        f"{opening} run_tools={entries}: the tool then runs, and the agent gets its recorded "
        'result. In a hand-written loop, name the function as "module:function".'
    )
