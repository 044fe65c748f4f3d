import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import openai
import pytest
from support.clients import chat_text, turns
from support.command import ROOT, command, report, write
from support.environment import DUMMY_KEYS
from support.loopback import Raw

from agentic_test import load_trace, use_cassette
from agentic_test.dialects.ollama.provider import OLLAMA

NODE = ["node", str(ROOT / "tests" / "node" / "agent.js")]
needs_node = pytest.mark.skipif(
    not (shutil.which("node") and (ROOT / "tests" / "node" / "node_modules").is_dir()),
    reason="Node.js and the openai npm package are not installed; scripts/setup does that",
)
CLIENT = """
import os, sys, httpx
base = os.environ["OPENAI_BASE_URL"]
sent = {"model": "m", "messages": [{"role": "user", "content": "a"}]}
"""


def under(*program, flags=()):
    return command("exec", "--cassette", "cassette.json", *flags, "--", *program)


def script(source, **options):
    return under(sys.executable, "-c", CLIENT + source, **options)


def in_process(prompt):
    create = openai.OpenAI().chat.completions.create
    plain = create(model="m", messages=turns(prompt)).choices[0].message.content
    return [plain, chat_text(create(model="m", messages=turns(prompt), stream=True))]


@needs_node
@pytest.mark.slow
def test_node_records_and_replays_and_so_does_this_process(server, keys, path):
    assert under(*NODE, "a").stdout.splitlines() == ["You said: a"] * 2
    assert DUMMY_KEYS["OPENAI_API_KEY"] not in path.read_text() and "cut" not in path.read_text()
    server.stop(), keys()
    done = under(*NODE, "a")
    assert (done.returncode, done.stdout.splitlines()) == (0, ["You said: a"] * 2)
    with use_cassette(path) as cassette:
        assert in_process("a") == ["You said: a"] * 2
        cassette.verify_exhausted()
    missed = under(*NODE, "b")
    assert missed.returncode and "First difference at $.messages[0].content" in missed.stderr


@needs_node
@pytest.mark.slow
def test_what_this_process_recorded_replays_in_node(server, keys, path):
    with use_cassette(path):
        in_process("a"), in_process("b")
    assert under(*NODE, "b", "a").returncode == 0
    unused = under(*NODE, "a")
    assert (unused.returncode, "went unused" in unused.stderr) == (1, True)
    assert under(*NODE, "a", flags=["--allow-unused"]).returncode == 0
    assert len(server.requests) == 4


@needs_node
@pytest.mark.slow
def test_an_evals_agent_can_be_a_command(server, keys):
    write("pyproject.toml", f"[tool.agentic-test.agents.Node]\ncommand = {json.dumps(NODE)}")
    expect = {"contains": "You said: hi", "max_steps": 2, "max_tokens": 30}
    write("evals/a.json", {"tests": [{"name": "a", "message": "hi", "expect": expect}]})
    for source in ("live", "replayed"):
        (attempt,) = report("run")["cases"][0]["attempts"]
        assert (attempt["source"], attempt["steps"], len(server.requests)) == (source, 2, 2)


@pytest.mark.slow
def test_the_exit_code_is_the_commands_unless_it_swallowed_a_miss(server, path):
    call = "httpx.post(base + '/chat/completions', json=sent)\n"
    assert script(f"{call}sys.exit(5)").returncode == 5
    assert '"incomplete": true' in path.read_text()
    assert script(call).returncode == 0
    assert script(f"sent['seed'] = 1\n{call}").returncode == 1
    assert under("no-such-program").returncode == 2
    assert (len(server.requests), load_trace(path).answer) == (1, "You said: a")


@pytest.mark.slow
def test_replay_hands_over_no_real_key_and_the_proxy_forwards_nowhere_else(server, keys):
    script("httpx.post(base + '/chat/completions', json=sent)")
    done = script(
        "print(os.environ['OPENAI_API_KEY'])\n"
        "root = base.rsplit('/', 2)[0]\n"
        "for url in (root + '/v1/chat/completions', base + '/%2e%2e/admin', base + '/unknown'):\n"
        "    print(httpx.post(url).status_code)\n"
        f"print(httpx.get('{server.url}/x', proxy=root).status_code)"
    )
    assert done.stdout.split() == [
        "agentic-test-placeholder-OPENAI_API_KEY",
        "404",
        "404",
        "400",
        "404",
    ]
    assert len(server.requests) == 1


@pytest.mark.slow
def test_a_stream_passes_as_it_arrives_and_may_be_abandoned(server):
    over = threading.Event()

    def events():
        yield b'data: {"n": 1}\n\n'
        over.wait(30)

    server.answer = lambda _: Raw(events(), "text/event-stream")
    reader = "with httpx.stream('POST', base + '/chat/completions', json=sent) as r:\n"
    reader += "    print(next(r.iter_lines()))"
    for _ in range(2):
        done = script(reader)
        assert (done.returncode, json.loads(done.stdout[5:])) == (0, {"n": 1}), done.stderr
    over.set()
    assert '"cut": true' in Path("cassette.json").read_text()


def test_a_chunked_request_is_read_whole_and_a_broken_one_is_refused(server, path):
    done = script(
        "import http.client, json\n"
        "url, text = httpx.URL(base + '/chat/completions'), json.dumps(sent)\n"
        "with httpx.Client() as client:\n"
        "    for _ in range(2):\n"
        "        print(client.post(url, content=map(str.encode, text)).status_code)\n"
        "raw = http.client.HTTPConnection(url.host, url.port)\n"
        "raw.request('POST', url.path, b'zz\\r\\n', {'transfer-encoding': 'chunked'})\n"
        "print(raw.getresponse().status)"
    )
    assert done.stdout.split() == ["200", "200", "413"], done.stderr
    assert [call.text for call in load_trace(path).calls] == ["You said: a"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("upstream", ["variable", "setting"])
def test_groqs_path_is_not_doubled_and_a_header_keeps_its_bytes(upstream, server, monkeypatch):
    if upstream == "variable":
        monkeypatch.setenv("GROQ_BASE_URL", server.url)
    else:
        write("pyproject.toml", f'[tool.agentic-test.upstreams]\ngroq = "{server.url}/openai/v1"')
    script = """
import groq, httpx
client = groq.Groq(api_key="a", http_client=httpx.Client(headers={"x-title": "Café".encode()}))
client.chat.completions.create(model="m", messages=[{"role": "user", "content": "a"}])
"""
    done = command("exec", "--cassette", "c.json", sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr
    (request,) = server.requests
    assert request.parts.path == "/openai/v1/chat/completions"
    assert request.headers["x-title"].encode("latin-1") == "Café".encode()


@pytest.mark.parametrize(
    ("value", "url"),
    [
        ("127.0.0.1", "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        ("[::1]", "http://[::1]:11434"),
        ("https://localhost/", "https://localhost"),
    ],
)
def test_ollamas_host_is_read_as_its_sdk_reads_it(value, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", value)
    assert OLLAMA.current_url() == url


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it sends signals")
@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_command_too(number):
    script = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    arguments = ["-m", "agentic_test", "exec", "--cassette", "c.json", sys.executable, "-c", script]
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        child = int(process.stdout.readline())
        process.send_signal(number)
        assert process.wait(20) == 128 + number
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
