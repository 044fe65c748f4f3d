import anthropic
import pytest
from support.calls import say, user

from agentic_test import EvalCheck, require, use_cassette

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("a", "b")]
CHECK = EvalCheck.stable_prefix()


def talk(server, prompt=lambda n: "Help.", tools=lambda n: TOOLS, edit=list, between=tuple):
    history = []
    for n in range(3):
        history.append(user(f"Question {n}"))
        reply = say(
            server, {"role": "system", "content": prompt(n)}, *edit(history), tools=tools(n)
        )
        history.append({"role": "assistant", "content": reply})
        between()


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"prompt": lambda n: f"It is 12:0{n}. Help."}, r"\$.messages\[0\].content"),
        ({"prompt": lambda n: ["Tea.", "Cats sleep.", "Go"][n]}, r"\$.messages\[0\].content"),
        ({"prompt": lambda n: f"{n}:00", "tools": lambda n: []}, r"\$.messages\[0\].content"),
        (
            {
                "prompt": lambda n: f"You help, today is {('Mon', 'Tues', 'Fri')[n]}day",
                "tools": lambda n: [],
            },
            "content",
        ),
        ({"tools": lambda n: TOOLS[:: (-1) ** n]}, r"\$.tools\[0\].function.name"),
        ({"edit": lambda history: history[-3:]}, r"\$.messages\[1\].content"),
        (
            {"edit": lambda h: [m | {"content": "..."} for m in h[:-1]] + h[-1:]},
            r"\$.messages\[1\]",
        ),
    ],
)
def test_what_breaks_the_cache_is_named_also_in_replay(server, path, change, place):
    for mode in ("record", "replay"):
        with use_cassette(path, mode=mode, mask=r"12:\d\d") as cassette:
            talk(server, **change)
        with pytest.raises(AssertionError, match=rf"{place}.*the cache loses about \d+ token"):
            require(cassette.trace, CHECK)


def test_sub_agents_and_hand_offs_are_conversations_of_their_own(server, path):
    def sub_agent():
        say(server, {"role": "system", "content": "Translate."}, f"Text {len(server.requests)}")

    with use_cassette(path) as cassette:
        talk(server, between=sub_agent)
        talk(
            server,
            prompt=lambda n: ["Route.", "Bill people."][n > 0],
            tools=lambda n: TOOLS[n > 0 :],
        )
    require(cassette.trace, CHECK)


def test_a_moving_cache_marker_is_no_difference(server, keys, path):
    client, history = anthropic.Anthropic(), []
    with use_cassette(path) as cassette:
        for question in ("One", "Two", "Three"):
            block = {"type": "text", "text": question, "cache_control": {"type": "ephemeral"}}
            messages = [*history, user([block])]
            reply = client.messages.create(
                model="m", max_tokens=9, system="Help.", messages=messages
            )
            history += [user(question), {"role": "assistant", "content": reply.content[0].text}]
    require(cassette.trace, CHECK)
    with pytest.raises(AssertionError, match="2 of 3 requests continue another"):
        require(cassette.trace, ~CHECK)
