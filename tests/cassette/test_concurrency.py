import asyncio
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import openai
import pytest
import trio
from support.calls import say
from support.clients import turns
from support.loopback import echo

from agentic_test import CassetteError, load_trace, use_cassette

PROMPTS = [f"question {n}" for n in range(50)]


@pytest.fixture(autouse=True)
def uneven(server):
    delays = random.Random(0)
    server.answer = lambda request: time.sleep(delays.random() / 100) or echo(request)


def shuffled(seed):
    return random.Random(seed).sample(PROMPTS, len(PROMPTS))


async def two_turns(sdk, prompt):
    history = turns(prompt)
    for follow_up in (f"more on {prompt}", None):
        answer = await sdk.chat.completions.create(model="m", messages=history)
        assert answer.choices[0].message.content == f"You said: {history[-1]['content']}"
        history += [{"role": "assistant", "content": "ok"}, *turns(follow_up)]


async def test_fifty_tasks_get_their_own_answers_and_always_the_same_file(server, keys, path):
    files = []
    for seed, mode in enumerate(("record", "record", "replay")):
        async with use_cassette(path, mode=mode) as cassette, openai.AsyncOpenAI() as sdk:
            await asyncio.gather(*(two_turns(sdk, prompt) for prompt in shuffled(seed)))
            cassette.verify_exhausted()
        files.append(path.read_bytes())
    assert (len(server.requests), files[0]) == (200, files[1])
    assert [len(call.messages) for call in load_trace(path).calls] == [1, 3] * 50


def in_threads(work, prompts):
    answers = {}
    threads = [threading.Thread(target=lambda p=p: answers.update({p: work(p)})) for p in prompts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [answers[prompt] for prompt in prompts]


@pytest.mark.parametrize("kind", ["threads", "executor", "multiprocessing"])
@pytest.mark.slow
def test_fifty_threaded_calls_get_their_own_answers(kind, server, path):
    files = []
    with ThreadPoolExecutor(8) as executor, ThreadPool(8) as pool:
        list(executor.map(time.sleep, [0.01] * 8))
        spread = {"threads": in_threads, "executor": executor.map, "multiprocessing": pool.map}[
            kind
        ]
        for seed, mode in enumerate(("record", "record", "replay")):
            with use_cassette(path, mode=mode):
                answers = list(spread(lambda prompt: say(server, prompt), shuffled(seed)))
            assert answers == [f"You said: {prompt}" for prompt in shuffled(seed)]
            files.append(path.read_bytes())
    assert (len(server.requests), files[0]) == (100, files[1])


def test_calls_that_follow_one_another_keep_their_order(server, path):
    with use_cassette(path):
        say(server, "z plan")
        in_threads(lambda prompt: say(server, prompt), ["y"])
        in_threads(lambda prompt: say(server, prompt), ["x"])
        say(server, "m middle")
        together = threading.Barrier(3, timeout=10)
        in_threads(lambda prompt: (together.wait(), say(server, prompt)), ["d", "c", "b"])
        say(server, "a summary")
    assert "".join(call.messages[0].text[0] for call in load_trace(path).calls) == "zyxmbcda"


def assert_apart(server):
    assert len(server.requests) == 4
    for name in "ab":
        assert [call.text for call in load_trace(f"{name}.json").calls] == [f"You said: {name}"] * 2


def test_two_cassettes_in_two_threads_share_a_pool_and_never_mix(server):
    both = threading.Barrier(2, timeout=10)

    def work(name):
        with use_cassette(f"{name}.json"):
            both.wait()
            say(server, name)
            pool.submit(say, server, name).result()
            both.wait()

    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            in_threads(work, "ab")
    assert_apart(server)


async def test_two_cassettes_in_two_tasks_never_mix(server):
    both = asyncio.Barrier(2)

    async def work(name):
        async with use_cassette(f"{name}.json"):
            await both.wait()
            await asyncio.to_thread(say, server, name)
            await asyncio.get_running_loop().run_in_executor(None, say, server, name)
            await both.wait()

    for _ in range(2):
        await asyncio.gather(*map(work, "ab"))
    assert_apart(server)


def test_it_works_under_trio(server, keys, path):
    async def main():
        async with use_cassette(path), openai.AsyncOpenAI() as sdk:
            await two_turns(sdk, "a")

    trio.run(main)
    trio.run(main)
    assert len(server.requests) == 2


@pytest.mark.filterwarnings("ignore:No model call")
def test_a_call_whose_owner_cannot_be_told_is_refused(server):
    go, outcome = threading.Event(), queue.Queue()
    opened = threading.Barrier(3, timeout=10)

    def stranger():
        opened.wait()
        try:
            outcome.put(say(server, "whose?"))
        except CassetteError as error:
            outcome.put(str(error))
        go.set()

    def hold_open(name):
        with use_cassette(f"{name}.json"):
            opened.wait()
            go.wait(10)

    threading.Thread(target=stranger).start()
    in_threads(hold_open, "ab")
    assert "Cannot tell who owns the call" in outcome.get()
    assert not server.requests
