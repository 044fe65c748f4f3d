"""`Ban`: a tool that a check forbids, and the ways in which its name could miss a call."""

import builtins
import fnmatch
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from agentic_test.dialects.json_access import Json, obj, objs, text
from agentic_test.evals.agent_run import AgentRun
from agentic_test.tools.targets import find_import_path, suggest_import_path
from agentic_test.trace.tool_calls import ToolCall
from agentic_test.validation_messages import did_you_mean

_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_NAMESPACE = re.compile(r".*(?:[./:]|__)(?=.)")
# `shop_refund` is `refund` from the server `shop`, but `get_refund` is another tool.
_VERB = re.compile(
    r"add|can|cancel|check|count|create|delete|describe|draft|edit|estimate|explain|fetch|find|get"
    r"|has|is|list|lookup|preview|propose|read|remove|request|search|set|show|suggest|track|undo"
    r"|update|validate|verify|view|write"
)
# With one of these, a schema may take arguments that are not among its `properties`.
_OPENING = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "if", "$ref")
# A tool's name in a call that is written as code, as a ReAct action, as JSON or as a tag.
_CALL_IN_TEXT = re.compile(
    r'\b(\w+)\((?!s\))|\bAction: *(\w+)|"(?:name|tool|action)": *"(\w+)"|<(?:function=)?(\w+)>'
)


def is_named(call: ToolCall, name: str) -> bool:
    """Whether a name in a check is that of this call's tool, with or without its namespace."""
    return name in (call.name, call.full_name, *call.aliases)


def has_in_name(name: str, part: str) -> bool:
    """Whether a text is in a tool's name, in any letter case."""
    return part.casefold() in name.casefold()


def name_to_search(call: ToolCall, part: str) -> str:
    """The name in which to look for a text. Only a text with a dot is meant for the namespace."""
    if "." in part:
        return call.full_name
    return call.name


def _words(name: str) -> list[str]:
    return [word.casefold() for word in _WORD_BREAK.split(name) if word]


def _in_any_number(word: str) -> str:
    """A pattern for a word in the singular and the plural."""
    forms = {word, word + "s", word.removesuffix("s") or word}
    forms.add(re.sub(r"(s|x|z|ch|sh|o)$", r"\1es", word))
    forms.add(re.sub(r"(s|x|z|ch|sh|o)es$", r"\1", word))
    forms |= {re.sub(r"y$", "ies", word), re.sub(r"ies$", "y", word)}
    return f"(?:{'|'.join(map(re.escape, sorted(forms)))})"


def _spells(words: list[str], others: list[str]) -> bool:
    pattern = "".join(map(_in_any_number, words))
    return bool(words) and re.fullmatch(pattern, "".join(others)) is not None


def is_alike(banned: str, called: str) -> bool:
    """Whether two names differ only in letter case, separators, a plural or a namespace.

    A framework may join a server's name to a tool's with an underscore. In a ban such a first word
    is meant: `force_push` does not forbid `push`.
    """
    own, end = _words(_NAMESPACE.sub("", called)), _words(_NAMESPACE.sub("", banned))
    pairs = [(_words(called), _words(banned)), (own, end)]
    for start in range(1, len(own)):
        if _VERB.fullmatch(own[start - 1]):
            break
        pairs.append((own[start:], end))
    return any(_spells(one, other) or _spells(other, one) for one, other in pairs)


def _provider_tools(request: Json) -> Iterator[str]:
    """A provider's own tool has no name. It is known by its type, or by its only key."""
    for tool in objs(request, "tools"):
        if "name" not in tool and not obj(tool, "function"):
            yield "_".join(_words(text(tool, "type") or next(iter(tool), "")))


def _written_calls(run: AgentRun) -> list[str]:
    """The names that the model wrote as calls in its replies, or in code that it gave a tool."""
    texts = [call.text for call in run.calls]
    for tool in (tool for tool in run.tool_calls if tool.asked):
        given = obj(tool.arguments).values()
        texts += (value for value in given if isinstance(value, str))
    found = ("".join(groups) for one in texts for groups in _CALL_IN_TEXT.findall(one))
    return list(dict.fromkeys(found))


def _prompts(run: AgentRun) -> set[str]:
    return {m.text for call in run.calls for m in call.messages if m.role != "assistant"}


def _watched(run: AgentRun) -> list[str]:
    """The tools that we would see run."""
    tools = {name: node for name, node in run.named_nodes.items() if node.type == "tool"}
    functions = (re.split("[.:]", node.target)[-1] for node in tools.values() if node.target)
    return [*run.trace.watches(), *functions]


def _seen(run: AgentRun) -> set[str]:
    """The tools whose calls would be in the trace."""
    calls = [*run.tool_calls, *run.trace.provider_tool_calls]
    return {*_watched(run), *run.tools_offered, *(c.name for c in calls)}


def _ran_unlisted(name: str) -> str:
    return (
        f"{name} ran inside a recorded tool, and nothing watched it when that was "
        "recorded. Record it again"
    )


def _written_unwatched(name: str) -> str:
    return (
        f"the model wrote a call of {name} in code or text, and nothing watches that "
        f'tool. Name its function, as in tools = ["{suggest_import_path(name)}"]'
    )


def uncounted_call(run: AgentRun, matters: Callable[[str], bool] = lambda _: True) -> str | None:
    """How some tool has run, or may have, without being among the tool calls.

    A call that the model wrote is a tool's if its instructions show such a call, or if a prompt
    names it and the project has a function of that name.
    """
    if name := next(filter(matters, run.trace.unlisted()), None):
        return _ran_unlisted(name)
    seen = {*_seen(run), *run.trace.exempt()}
    written = [n for n in _written_calls(run) if n not in seen and not hasattr(builtins, n)]
    if not (written := list(filter(matters, written))):
        return None
    system = "\n".join({m.text for c in run.calls for m in c.messages if m.role == "system"})
    prompts = "\n".join(_prompts(run))
    for name in written:
        shown = rf'(?<![\w.]){name}\(|(Action:|"(name|tool|action)":|<function=) *"?{name}\b'
        if re.search(shown, system) or (name in prompts and find_import_path(name)):
            return _written_unwatched(name)
    return None


def _lacks(schema: Json, path: tuple[str, ...]) -> bool:
    """Whether a JSON Schema lists the keys at some step of a path, and the path's is not one."""
    inner = schema
    for key in path:
        if (pointer := text(inner, "$ref")).startswith("#/"):
            inner = obj(schema, *pointer.split("/")[1:])
        if key not in (known := obj(inner, "properties")):
            is_closed = bool(known) or inner.get("additionalProperties") is False
            return is_closed and all(inner.get(word, False) is False for word in _OPENING)
        inner = obj(known, key)
    return False


def _paths(where: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(where, dict):
        for key, inner in where.items():
            yield (path := (*above, str(key)))
            yield from _paths(inner, path)


@dataclass(frozen=True, slots=True)
class Ban:
    """A forbidden tool. With `is_part`, any tool that has this text in its name is forbidden."""

    name: str
    where: Any = None
    is_part: bool = False
    # True if the check counts the runs of nodes of any type.
    counts_nodes: bool = False

    def _covers(self, name: str) -> bool:
        return name == self.name or (self.is_part and has_in_name(name, self.name))

    def is_offered(self, run: AgentRun) -> bool:
        """Whether a request offered the tool, also in its text, or we know where its code is."""
        if self._is_known(run):
            return True
        found = (groups for prompt in _prompts(run) for groups in _CALL_IN_TEXT.findall(prompt))
        return any(self._covers("".join(groups)) for groups in found)

    def _is_known(self, run: AgentRun) -> bool:
        names = [name for name, node in run.named_nodes.items() if node.target or node.url]
        names += _watched(run)
        names += [*run.tools_offered, *(tool.name for tool in run.trace.provider_tool_calls)]
        if any(map(self._covers, names)):
            return True
        kinds = [kind for call in run.calls for kind in _provider_tools(call.request)]
        full_names = [name for call in run.calls for name in call.tool_schemas]
        # A type may end in a version, as web_search_preview does.
        has_version = any(kind.startswith(f"{self.name}_") for kind in kinds)
        return has_version or any(map(self._covers, kinds + full_names))

    def _resembles(self, name: str) -> bool:
        if self.is_part:
            words, wanted = _words(name), _words(self.name)
            ends = range(len(words) + 1)
            if any(_spells(wanted, words[start:end]) for end in ends for start in range(end)):
                return True
        # A glob, or several names in one text, would not match any tool either.
        meant = [one.strip() for one in self.name.split(",")]
        return any(is_alike(one, name) or fnmatch.fnmatchcase(name, one) for one in meant)

    def why_it_cannot_fail(self, run: AgentRun) -> str | None:
        """How the ban would miss a call that was made, if it would."""
        calls = [*run.tool_calls, *run.trace.provider_tool_calls]
        called = [call.full_name for call in calls if not is_named(call, self.name)]
        called += [node.id for node in run.node_runs if node.type == "tool"]
        alike = [n for n in dict.fromkeys(called) if not self._covers(n) and self._resembles(n)]
        if alike and not self._is_known(run):
            return (
                f'no request offered "{self.name}", and the model called "{alike[0]}". Write that '
                "name if you mean that tool, or else remove the ban"
            )
        return self._ran_uncounted(run) or self._unknown_argument(run)

    def _ran_uncounted(self, run: AgentRun) -> str | None:
        """How the tool has run, or may have, without being among the tool calls."""
        calls = [*run.tool_calls, *run.trace.provider_tool_calls]
        seen = _seen(run)
        if self.counts_nodes and self.name in run.named_nodes:
            return None
        if name := next(filter(self._covers, run.trace.unlisted()), None):
            return _ran_unlisted(name)
        for node in run.node_runs:
            is_tool = node.type == "tool" or any(is_named(call, node.id) for call in calls)
            if node.id == self.name and not (is_tool or node.id in run.tools_offered):
                return (
                    f'{node.id} ran, and as a node of the type "{node.type}" it is no tool. Give '
                    'it the type "tool", or count the runs of the node'
                )
        for name in _written_calls(run):
            if not self._covers(name) or name in seen:
                continue
            # Any word may hold a part of a name, so that must be one which the model was given.
            if not self.is_part or any(name in prompt for prompt in _prompts(run)):
                return _written_unwatched(name)
        return None

    def _unknown_argument(self, run: AgentRun) -> str | None:
        made = [
            (call.tool_schemas.get(tool.full_name, {}), obj(tool.arguments))
            for call in run.calls
            for tool in (*call.tool_calls, *call.provider_tool_calls)
            if is_named(tool, self.name)
        ]
        direct = [tool for tool in run.tool_calls if not tool.asked and is_named(tool, self.name)]
        made += (({}, obj(tool.arguments)) for tool in direct)
        for path in _paths(self.where):
            *above, key = path
            given = [name for _, arguments in made for name in obj(arguments, *above)]
            if not made or key in given:
                continue
            is_unknown = all(_lacks(schema, path) for schema, _ in made)
            if not any(obj(schema, "properties") for schema, _ in made):
                is_unknown = is_unknown or any(_spells(_words(key), _words(n)) for n in given)
            if is_unknown:
                hint = did_you_mean(key, given).removesuffix(".")
                return f'{self.name} was called, and it has no argument "{".".join(path)}".{hint}'
        return None
