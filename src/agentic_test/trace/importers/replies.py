"""Make one `Reply` of a logged reply's messages, and of the copies that an export has of it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Reply, ToolRequest, Usage
from agentic_test.dialects.evidence import TOKENS_OF_EMPTY_REPLY, read_generation
from agentic_test.dialects.json_access import Json
from agentic_test.dialects.openai.chat import OpenAIChat
from agentic_test.trace.importers.messages import (
    UNKNOWN_ARGUMENTS,
    AbsentContent,
    LoggedMessage,
    UnreadableMessage,
)
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.messages import Response

# With an inferred route, every dialect gets a try.
_ANY_DIALECT = Route(OpenAIChat(), "chat/completions", inferred="a span")


def reply_of(
    messages: Sequence[LoggedMessage], usage: Usage | None = None, *, are_choices: bool = False
) -> Reply:
    """The reply in these messages. Raises UnreadableMessage.

    Of several texts, the answer is the last, or the first if they are choices.
    """
    texts: list[str] = []
    commentary: list[str] = []
    asks: list[ToolRequest] = []
    is_blank, refused = True, False
    for message in messages:
        if field := message.unread_field:
            raise UnreadableMessage(f'a reply has the unknown field "{field[:40]}"')
        if said := "".join(message.texts):
            texts.append(said)
        commentary += filter(None, message.commentary)
        asks += message.asks
        is_blank, refused = is_blank and message.is_blank, refused or message.refused
    if is_blank and not (usage and usage.output_tokens <= TOKENS_OF_EMPTY_REPLY):
        raise AbsentContent("a reply has no content")
    if not texts:
        texts, commentary = ["".join(commentary)], []
    answer = texts.pop(0 if are_choices else -1)
    return Reply(answer, tuple(asks), refused=refused, commentary="\n\n".join(commentary + texts))


def _camel_case(value: Any) -> Any:
    """Google's SDK writes the API's fields in snake case. A tool's arguments keep their names."""
    if isinstance(value, list):
        return list(map(_camel_case, value))
    if not isinstance(value, dict):
        return value
    return {
        re.sub(r"_(\w)", lambda found: found[1].upper(), key): (
            item if key == "args" else _camel_case(item)
        )
        for key, item in value.items()
        if item is not None
    }


def _without_unset(ask: ToolRequest) -> ToolRequest:
    """An SDK writes null for each field of a provider's tool that the answer did not have."""
    if not (ask.by_provider and isinstance(ask.arguments, dict)):
        return ask
    return replace(ask, arguments={k: v for k, v in ask.arguments.items() if v is not None})


def provider_reply(answer: Json) -> Reply | None:
    """Read a provider's own answer as a live one is read. Raises UnreadableMessage."""
    if isinstance(answer.get("content"), dict):  # google-adk keeps only the first candidate.
        answer = {"candidates": [answer], "usage_metadata": answer.get("usage_metadata")}
    if "candidates" in answer:
        kept = ("candidates", "usage_metadata", "usageMetadata")
        answer = _camel_case({key: answer.get(key) for key in kept})
    reply, problem = read_generation(_ANY_DIALECT, Response(200, {}, JsonBody(answer)))
    if reply and problem:
        raise UnreadableMessage(problem)
    if reply is None or reply.content_missing or reply.pending:
        return None
    if (asks := tuple(map(_without_unset, reply.asks))) != reply.asks:
        return replace(reply, asks=asks)
    return reply


def said_in(reply: Reply) -> str:
    """All its text, without the white space in which copies differ."""
    return "".join((reply.commentary + reply.text).split())


def is_same_ask(one: ToolRequest, other: ToolRequest) -> bool:
    """Whether two copies surely show one tool call. Either may lack the id."""
    if one.id and other.id:
        return one.id == other.id and (one.name == other.name or one.by_provider)
    is_unknown = UNKNOWN_ARGUMENTS in (one.arguments, other.arguments)
    return one.name == other.name and (is_unknown or one.arguments == other.arguments)


def _all_asks(ours: Sequence[ToolRequest], theirs: Sequence[ToolRequest]) -> list[ToolRequest]:
    """Each call that either copy has, once. Copies may differ in a call's id and arguments."""
    asks, left, unpaired = list(ours), list(theirs), list(range(len(ours)))

    def pair(fits: Callable[[ToolRequest, ToolRequest], bool]) -> None:
        for n in list(unpaired):
            if twin := next((other for other in left if fits(asks[n], other)), None):
                left.remove(twin)
                unpaired.remove(n)
                ask = asks[n]
                if ask.arguments == UNKNOWN_ARGUMENTS:
                    ask = replace(ask, arguments=twin.arguments)
                asks[n] = replace(
                    ask,
                    id=ask.id or twin.id,
                    namespace=ask.namespace or twin.namespace,
                    by_provider=ask.by_provider or twin.by_provider,
                )

    pair(is_same_ask)
    pair(lambda one, other: one.name == other.name)
    return asks + left


def combined(ours: Reply | None, theirs: Reply | None) -> Reply | None:
    """All that two copies of a reply hold. A text that only the second has becomes commentary."""
    if ours is None or theirs is None:
        return ours or theirs
    if not (ours.commentary or theirs.commentary or theirs.refused) and (ours.text, ours.asks) == (
        theirs.text,
        theirs.asks,
    ):
        return ours  # Most copies agree.
    asks = tuple(_all_asks(ours.asks, theirs.asks))
    refused = ours.refused or theirs.refused
    is_fuller = theirs.commentary or said_in(theirs) != said_in(ours)
    if is_fuller and said_in(theirs).startswith(said_in(ours)) and not ours.commentary:
        ours = theirs  # It is longer, or it tells the answer from the commentary.
    beside, known = [ours.commentary], (said_in(ours), said_in(Reply(ours.text + ours.commentary)))
    for said in (theirs.commentary, theirs.text):
        if not any("".join(said.split()) in whole for whole in known):
            beside.append(said)
    return replace(ours, asks=asks, refused=refused, commentary="\n\n".join(filter(None, beside)))


def fuller_usage(ours: Usage | None, theirs: Usage | None) -> Usage | None:
    """The first count of a call's tokens, with the cache's share if only the second has that."""
    if ours is None or theirs is None or ours == theirs or ours.input_tokens != theirs.input_tokens:
        return ours or theirs
    return Usage(
        ours.input_tokens,
        max(ours.output_tokens, theirs.output_tokens),
        ours.cache_read_tokens or theirs.cache_read_tokens,
        ours.cache_write_tokens or theirs.cache_write_tokens,
    )
