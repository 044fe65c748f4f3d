"""What a mismatch offers for a value that is new on each run works when it is pasted."""

import base64
import json
import re
import string
import tomllib
from random import Random
from uuid import UUID

import pytest
from support.calls import CHAT, body, post
from support.loopback import as_json

from agentic_test import CassetteMismatchError, masks, use_cassette

VALUES = {
    "duration": lambda r: f"Ran 1 test in {r.random():.3f}s\n\nOK",
    "several": lambda r: f"pid={r.randrange(10**5)} took {r.randrange(999)} ms, {r.random()}",
    "json": lambda r: json.dumps({"id": r.randbytes(6).hex(), "at": r.random(), "n": 1}),
    "repr": lambda r: str({"object": f"<Order at 0x{r.randbytes(6).hex()}>"}),
    "prefix": lambda r: f"Made ticket_{''.join(r.choices(string.ascii_lowercase, k=8))}.txt",
    "base64": lambda r: f"The nonce is {base64.b64encode(r.randbytes(32)).decode()}",
    "alone": lambda r: "".join(r.choices(string.ascii_letters, k=12)),
    "clock": lambda r: f"It is {r.randrange(24)}:{r.randrange(60):02}:{r.randrange(60):02} now",
    "mixed": lambda r: f"Run {UUID(int=r.getrandbits(128))} is number {r.randrange(10**6)}",
    "listing": lambda r: (
        f"-rw-r--r-- 1 me me 12 May {r.randrange(1, 29):2} 09:{r.randrange(60):02} a"
    ),
}


def with_result(content):
    call = {"id": "a", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": content}
    return body("Go", {"role": "assistant", "tool_calls": [call]}, result)


@pytest.fixture
def send(server, path):
    """Records the first request. Of a later one, it gives the message of its miss, if any."""
    server.answer = lambda _: as_json({})

    def send(request, url=CHAT, **options):
        try:
            with use_cassette(path, mode="auto", **options):
                post(server, request, url)
        except CassetteMismatchError as error:
            return str(error)
        return None

    return send


def pasted(message):
    return eval(f"dict({re.search(r'or pass (.*)[.]', message)[1]})", {"masks": masks})


@pytest.mark.parametrize("request_with", [with_result, body])
@pytest.mark.parametrize("kind", VALUES)
def test_the_mask_holds_on_later_runs_and_hides_no_edit(send, kind, request_with):
    random = Random(kind)
    first, second, *later = (VALUES[kind](random) for _ in range(8))
    send(request_with(first))
    message = send(request_with(second))
    assert ('run_tools=["bash"]' in message) == (request_with is with_result)
    options = pasted(message)
    assert [send(request_with(value), **options) for value in later] == [None] * 6
    assert send(request_with(f"{second} It failed."), **options)
    assert send(request_with(second) | {"model": "another"}, **options)
    setting = tomllib.loads(re.search("that is: (.*)", message)[1])["mask"]
    assert [getattr(masks, one, one) for one in setting] == options["mask"]


def test_the_masks_in_use_are_kept(send):
    send(body("ANN took 1.5s"))
    options = pasted(send(body("Ann took 2.5s"), mask=re.compile("ann", re.I)))
    assert send(body("aNN took 11s"), **options) is None


def test_a_mask_that_names_a_secret_is_not_shown(send, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", secret := "zq7Xw2Kv9-Jy4Zp8Hb3Qf")
    send(body("Took 1s"))
    assert "Jy4Zp8" not in send(body("Took 2s"), mask=re.escape(secret))


def test_a_number_in_a_structured_result_is_ignored_by_its_path(send):
    def request(seconds):
        answer = {"functionResponse": {"name": "bash", "response": {"seconds": seconds}}}
        call = {"role": "model", "parts": [{"functionCall": {"name": "bash"}}]}
        return {"contents": [{"parts": [{"text": "Go"}]}, call, {"parts": [answer]}]}

    url = "/v1beta/models/m:generateContent"
    send(request(0.5), url)
    assert send(request(0.7), url, **pasted(send(request(0.6), url))) is None


@pytest.mark.parametrize(
    "edited",
    [body("Be kind. Take 1s"), body("Be kind. Take 2s"), body("Be brief. Take 1s", temperature=1)],
)
def test_an_edit_is_offered_no_mask(send, edited):
    send(body("Be brief. Take 1s"))
    assert "mask" not in send(edited).partition("If the change")[0]


@pytest.mark.parametrize(
    "time",
    ["May  7 09:30", "Dec 31 23:59", "May  7  2019", "7 May 09:30", "Thu Dec  3 09:08:36 UTC 2026"],
)
def test_dates_knows_the_times_of_ls_and_date(time):
    assert masks.DATES.sub("*", f"1 me me 12 {time} 2031.txt") == "1 me me 12 * 2031.txt"


@pytest.mark.parametrize(
    "folder",
    ["/my work/temp/job-1a", "/other/machine/pytest-of-me/pytest-3/test_a0", "/other/tmpa1_b2c3d"],
)
def test_tmp_paths_follows_tmpdir(folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/my work/temp/")
    assert masks.TMP_PATHS.sub("*", f"In {folder}/a.py, /srv/a.py") == "In */a.py, /srv/a.py"
