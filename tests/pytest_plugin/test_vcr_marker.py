"""Tests that were written for pytest-recording or pytest-vcr run on us unchanged.

The real plugin records each file. We then replay it, with and without that plugin installed.
"""

import json
import subprocess
import textwrap

import pytest
from support.command import command
from support.loopback import Raw, as_json, echo
from support.peers import PEERS, VCRPY_RECORDS

pytestmark = [pytest.mark.slow, VCRPY_RECORDS]

SECRET = "plain-words-in-a-row"
PLUGINS = {"pytest-recording": "pytest_recording.plugin", "pytest-vcr": "pytest_vcr"}
RECORD = {"pytest-recording": "--record-mode=once", "pytest-vcr": "--vcr-record=once"}
HEAD = """
import json, os, urllib.request, uuid
import httpx2, pytest, requests

BASE = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")

def say(text, base=BASE):
    sent = {"model": "m", "messages": [{"role": "user", "content": os.getenv("SAY", "") + text}]}
    response = httpx2.post(base + "/v1/chat/completions", json=sent)
    return response.json()["choices"][0]["message"]["content"]
"""
ONE_CALL = """
@pytest.mark.vcr
def test_a():
    assert say("hi").endswith("hi")
"""


def service(request):
    if request.parts.path == "/denied":
        return as_json({"error": "no"}, 401)
    if request.parts.path.startswith("/weather"):
        return Raw(b'{ "sky":  "%s" }' % SECRET.encode(), headers={"X-Forecast": SECRET})
    return echo(request)


class Project:
    def __init__(self, pytester, server, monkeypatch):
        self.pytester, self.server, self.monkeypatch = pytester, server, monkeypatch
        self.cassettes = pytester.path / "cassettes"

    def write(self, source, config=None):
        fixture = f"@pytest.fixture(scope='module')\ndef vcr_config():\n    return {config}\n"
        self.pytester.makepyfile(
            test_old=HEAD + textwrap.dedent(source) + (fixture if config else "")
        )

    def _run(self, peer, *flags):
        if peer and not (PEERS / peer).exists():
            pytest.skip(f"scripts/setup has not installed {peer}")
        self.monkeypatch.setenv("PYTHONPATH", str(PEERS / (peer or "none")))
        self.server.requests.clear()
        return self.pytester.runpytest_subprocess(*["-p", PLUGINS.get(peer)] * bool(peer), *flags)

    def record_with(self, peer="pytest-recording"):
        assert self._run(peer, RECORD[peer]).ret == 0
        return {path: path.read_bytes() for path in self.cassettes.rglob("*") if path.is_file()}

    def run(self, *flags, peer=None, settings=""):
        text = f"[tool.agentic-test]\nvcr_marker = true\n{settings}\n"
        self.pytester.makepyprojecttoml(text + "[tool.pytest.ini_options]" * ("pytest" not in text))
        return self._run(peer, "-p", "agentic_test", "--strict-markers", *flags)


@pytest.fixture
def project(pytester, server, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    server.answer = service
    return Project(pytester, server, monkeypatch)


@pytest.mark.parametrize("stays_installed", [True, False])
@pytest.mark.parametrize("peer", PLUGINS)
def test_every_url_replays_from_the_plugins_own_files(project, peer, stays_installed, monkeypatch):
    project.write(
        f"""
        pytestmark = pytest.mark.vcr

        class TestAgent:
            @pytest.mark.parametrize("text", ["a:b", "c/d"])
            def test_says(self, text):
                assert say(text).endswith(text)

        def test_other_services():
            answer = requests.post(BASE + "/weather", json={{"nonce": uuid.uuid4().hex}})
            assert answer.text == '{{ "sky":  "{SECRET}" }}'
            assert answer.headers["x-forecast"] == "{SECRET}"
            assert json.load(urllib.request.urlopen(BASE + "/weather?day=2"))["sky"]
            assert httpx2.get(BASE + "/denied").status_code == 401

        def test_no_call():
            pass

        def test_a_mock():
            transport = httpx2.MockTransport(lambda request: httpx2.Response(418))
            assert httpx2.Client(transport=transport).get(BASE).status_code == 418
        """
    )
    files = project.record_with(peer)
    installed = peer if stays_installed else None
    result = project.run(peer=installed)
    result.assert_outcomes(passed=5)
    result.stdout.fnmatch_lines(["cassettes: 5 replayed, 0 recorded*"])
    assert project.server.requests == []

    monkeypatch.setenv("SAY", "Changed: ")
    result = project.run(peer=installed)
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(["*First difference at $.messages[[]0].content*"])
    assert project.server.requests == []
    assert {p: p.read_bytes() for p in project.cassettes.rglob("*") if p.is_file()} == files


def test_without_the_setting_the_marker_is_left_to_its_plugin(project, monkeypatch):
    project.write(ONE_CALL)
    project.record_with()
    monkeypatch.setenv("SAY", "Changed: ")
    project._run("pytest-recording", "-p", "agentic_test").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("flags", "config", "calls", "passes"),
    [
        ([], None, 0, False),
        (["--record-mode=none"], {"record_mode": "all"}, 0, False),
        (["--record-mode", "once"], None, 0, False),
        (["--record-mode=new_episodes"], None, 1, True),
        (["--record-mode=all"], None, 2, True),
        (["--record-mode=rewrite"], None, 2, True),
        (["--record-mode=all"], {"record_mode": "none"}, 0, False),
        (["--vcr-record=all"], {"record_mode": "none"}, 2, True),
        (["--cassette-mode=update"], {"record_mode": "none"}, 1, True),
        ([], {"record_mode": "new_episodes"}, 1, True),
    ],
)
def test_modes_after_a_call_is_added(project, flags, config, calls, passes):
    project.write(ONE_CALL)
    files = project.record_with()
    project.write(ONE_CALL + "    urllib.request.urlopen(BASE + '/weather').read()\n", config)
    assert (project.run(*flags).ret == 0) == passes
    assert len(project.server.requests) == calls
    assert all(path.read_bytes() == data for path, data in files.items())
    assert (project.cassettes / "test_old/test_a.json").exists() == passes
    assert (project.run("--record-mode=none").ret == 0) == passes
    assert project.server.requests == []


def test_a_missing_file_is_recorded_only_on_request(project):
    project.write(ONE_CALL)
    result = project.run()
    result.stdout.fnmatch_lines(["*There is no cassette at*AGENTIC_RECORD=1 pytest*"])
    assert result.ret == 1 and project.server.requests == []
    project.run("--disable-recording").assert_outcomes(passed=1)
    assert not project.cassettes.exists()
    project.run("--record-mode=once").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)
    assert project.server.requests == []


@pytest.mark.parametrize("peer", [None, *PLUGINS])
def test_in_ci_only_a_typed_flag_records(project, peer, monkeypatch):
    monkeypatch.setenv("CI", "true")
    project.write(ONE_CALL, {"record_mode": "once"})
    committed = '[tool.pytest.ini_options]\naddopts = "--record-mode=once"'
    project.run(peer=peer, settings=committed).assert_outcomes(failed=1)
    assert project.server.requests == []
    project.run("--record-mode=once", peer=peer).assert_outcomes(passed=1)


def test_the_filters_apply_to_matching_and_to_new_recordings(project):
    project.write(
        f"""
        def scrub(response):
            response["headers"].pop("X-Forecast", None)
            response["body"]["string"] = response["body"]["string"].replace(b"plain", b"other")
            return response

        def skip_health(request):
            return None if request.path == "/weather/health" else request

        @pytest.mark.vcr(filter_sensitive_data={{"<NAME>": "Ada"}})
        def test_a():
            assert requests.get(BASE + "/weather/health").ok
            form = {{"pin": "{SECRET}", "city": "Oslo"}}
            assert requests.post(BASE + "/weather?who=" + uuid.uuid4().hex, form).ok
            assert say("I am Ada")
        """,
        '{"filter_query_parameters": ["who"], "filter_post_data_parameters": [("pin", "0")], '
        '"before_record_response": scrub, "before_record_request": skip_health}',
    )
    project.record_with()
    for flags, calls in (([], 1), (["--record-mode=all"], 3), ([], 1)):
        project.run(*flags).assert_outcomes(passed=1)
        assert len(project.server.requests) == calls
    text = (project.cassettes / "test_old/test_a.json").read_text()
    assert "other-words" in text and "<NAME>" in text and "Oslo" in text
    assert not any(word in text for word in (SECRET, "Ada", "who", "health"))


def test_an_option_that_we_cannot_apply_stops_a_recording(project):
    project.write(ONE_CALL, '{"before_save_interaction": lambda *given: given[:2]}')
    result = project.run("--record-mode=once")
    result.stdout.fnmatch_lines(["*has before_save_interaction, which we cannot apply*"])
    assert project.server.requests == [] and not project.cassettes.exists()


def test_ignored_hosts_go_live(project):
    project.write(ONE_CALL, {"ignore_localhost": True})
    project.run().assert_outcomes(passed=1)
    assert len(project.server.requests) == 1 and not project.cassettes.exists()


@pytest.mark.parametrize("recorded_by_us", [False, True])
def test_a_projects_own_match_on_counts_unless_it_is_strict(project, recorded_by_us, monkeypatch):
    project.pytester.makeconftest(
        """
        def pytest_recording_configure(config, vcr):
            vcr.register_matcher("model", lambda a, b: (b'"m"' in a.body) == (b'"m"' in b.body))
        """
    )
    project.write(ONE_CALL, {"match_on": ["method", "path", "model"]})
    project.run("--record-mode=once") if recorded_by_us else project.record_with()
    monkeypatch.setenv("SAY", "Changed: ")
    result = project.run()
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*match_on let*answer although*$.messages[[]0].content*"])
    project.run(settings="strict = true").assert_outcomes(failed=1)


def test_names_folders_extra_files_repeats_and_the_vcr_fixture(project):
    project.write(
        """
        @pytest.fixture(scope="module")
        def vcr_cassette_dir():
            return os.path.abspath("cassettes/all")

        @pytest.mark.default_cassette("shared")
        @pytest.mark.vcr(serializer="json")
        def test_a(vcr):
            say("one")
            assert len(vcr) == 1 and json.loads(vcr.requests[0].body)["model"] == "m"

        @pytest.mark.vcr("shared.json", serializer="json", allow_playback_repeats=True)
        def test_b(vcr):
            assert say("one") == say("one")
            assert vcr.play_count == 2 and vcr.all_played
        """
    )
    files = project.record_with()
    project.run().assert_outcomes(passed=2)
    assert project.server.requests == []
    project.run("--record-mode=all", "-k", "test_a").assert_outcomes(passed=1)
    assert all(path.read_bytes() == data for path, data in files.items())
    assert json.loads((project.cassettes / "all/shared.agentic.json").read_text())["exchanges"]


def test_recording_one_test_keeps_what_others_need_of_a_shared_file(project):
    project.write(
        """
        pytestmark = [pytest.mark.vcr(match_on=["body"]), pytest.mark.default_cassette("all")]

        @pytest.mark.parametrize("text", ["a", "b"])
        def test_says(text):
            assert say(text).endswith(text)
        """
    )
    assert project._run("pytest-recording", "--record-mode=new_episodes").ret == 0
    project.run("--record-mode=all", "test_old.py::test_says[a]").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=2)


def test_a_client_that_we_cannot_answer_is_refused_in_replay(project):
    project.write(
        """
        import socket

        @pytest.mark.vcr
        def test_a():
            with socket.create_connection(("127.0.0.1", int(BASE.rpartition(":")[2]))) as raw:
                raw.sendall(b"GET /weather HTTP/1.1\\r\\nhost: 127.0.0.1\\r\\n\\r\\n")
        """
    )
    project.run().stdout.fnmatch_lines(["*Replay refused a call to 127.0.0.1*ignore_hosts*"])
    assert project.server.requests == []


def test_our_fixture_reads_the_trace_and_our_marker_wins(project):
    project.write(ONE_CALL)
    project.record_with()
    project.write(
        """
        pytestmark = pytest.mark.vcr

        def test_a(cassette):
            say("hi")
            assert cassette.trace.answer == "You said: hi"

        @pytest.mark.cassette
        def test_moved():
            say("new")
        """
    )
    project.run(peer="pytest-recording").assert_outcomes(passed=2)
    assert len(project.server.requests) == 1


def test_a_cassette_that_the_test_opens_with_vcrpy_answers_first(project):
    project.write(
        """
        @pytest.mark.vcr
        def test_a(vcr):
            with vcr.use_cassette("inner.yaml"):
                assert say("inside")
            assert say("outside")
        """
    )
    project.record_with("pytest-vcr")
    result = project.run(peer="pytest-vcr")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["cassettes: 1 replayed, 0 recorded*"])
    assert project.server.requests == []


def test_a_stricter_match_on_chooses_among_equal_requests_and_rejects_others(project, monkeypatch):
    project.server.answer = lambda request: as_json(request.headers["x-tenant"])
    project.write(
        """
        @pytest.mark.vcr(match_on=["uri", "headers"])
        def test_a():
            for tenant in os.getenv("TENANTS", "ab"):
                assert httpx2.get(BASE, headers={"X-Tenant": tenant}).json() in tenant + "c"
        """
    )
    project.record_with()
    monkeypatch.setenv("TENANTS", "ba")
    project.run().assert_outcomes(passed=1)
    monkeypatch.setenv("TENANTS", "c")
    project.run().stdout.fnmatch_lines(["*match_on rejects the request by headers*", "*1 failed*"])


def test_filters_see_names_as_they_were_sent_and_hidden_values_come_back(project):
    project.write(
        f"""
        def scrub(response):
            kept = {{k: v for k, v in response["headers"].items() if not k.startswith("X-")}}
            return response | {{"headers": kept}}

        @pytest.mark.vcr(before_record_response=scrub, filter_sensitive_data={{"<SKY>": "a-row"}})
        @pytest.mark.parametrize("client", [requests, httpx2], ids=["requests", "httpx2"])
        def test_a(client):
            assert client.get(BASE + "/weather").json() == {{"sky": "{SECRET}"}}
        """
    )
    for flags in (["--record-mode=once"], []):
        project.run(*flags).assert_outcomes(passed=2)
    text = "".join(path.read_text() for path in project.cassettes.rglob("*.json"))
    assert text.count("<SKY>") == 2 and "a-row" not in text and "x-forecast" not in text.lower()


@pytest.mark.parametrize(
    ("peer", "flags", "override"),
    [
        ("pytest-vcr", [], "def vcr(vcr):\n    vcr.record_mode = 'none'\n    return vcr"),
        ("pytest-recording", ["--record-mode=once"], "def record_mode():\n    return 'none'"),
    ],
)
def test_a_fixture_can_forbid_recording(project, peer, flags, override):
    project.write(f"{ONE_CALL}\n@pytest.fixture(scope='module')\n{override}\n")
    project.run(*flags, peer=peer).assert_outcomes(failed=1)
    assert project.server.requests == []


@pytest.mark.parametrize("mode", ["new_episodes", "all"])
@pytest.mark.parametrize("peer", PLUGINS)
def test_only_the_owner_of_a_file_drops_the_calls_of_another_test(project, peer, mode):
    project.write(ONE_CALL, {"match_on": ["body"]})
    other = project.pytester.path.joinpath("test_old.py").read_text().replace('"hi"', '"ho"')
    if peer == "pytest-recording":
        marker = '@pytest.mark.default_cassette("../test_old/test_a.yaml")\ndef test_a'
        other = other.replace("def test_a", marker)
        (project.cassettes / "test_other").mkdir(parents=True)
    project.pytester.makepyfile(test_other=other)
    flag = RECORD[peer].removesuffix("once")
    assert project._run(peer, f"{flag}new_episodes").ret == 0
    project.run(flag + mode, "test_old.py", peer=peer).assert_outcomes(passed=1)
    # pytest-vcr's paths do not name the module, so no one test owns them.
    dropped = int((peer, mode) == ("pytest-recording", "all"))
    project.run(f"{flag}none", peer=peer).assert_outcomes(passed=2 - dropped, failed=dropped)


def test_an_extra_file_is_read_from_its_new_recording_and_can_be_rewound(project, monkeypatch):
    project.write(
        ONE_CALL
        + """
@pytest.mark.vcr("test_a.yaml")
def test_b(vcr):
    say("hi")
    vcr.rewind()
    assert say("hi") and vcr.play_count == 1
"""
    )
    project.record_with()
    monkeypatch.setenv("SAY", "Changed: ")
    project.run("--record-mode=all", "-k", "test_a").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=2)


def test_new_episodes_follows_match_on_and_does_not_make_an_old_answer_look_new(
    project, monkeypatch
):
    project.write(ONE_CALL, {"match_on": ["uri"]})
    project.record_with()
    project.write(ONE_CALL + "    requests.get(BASE + '/weather')\n", {"match_on": ["uri"]})
    monkeypatch.setenv("SAY", "Changed: ")
    project.run("--record-mode=new_episodes").assert_outcomes(passed=1)
    assert [request.parts.path for request in project.server.requests] == ["/weather"]
    assert "Changed" not in (project.cassettes / "test_old/test_a.json").read_text()
    project.run("--cassette-mode=update").assert_outcomes(passed=1)
    assert "Changed" in (project.cassettes / "test_old/test_a.json").read_text()


def test_a_session_gets_the_cookies_of_a_vcrpy_file(project):
    cookies = "a=1; Expires=Wed, 21 Oct 2099 07:28:00 GMT\r\nSet-Cookie: b=2"
    project.server.answer = lambda request: Raw(headers={"Set-Cookie": cookies})
    project.write(
        """
        @pytest.mark.vcr
        def test_a():
            session = requests.Session()
            session.get(BASE)
            assert session.cookies.get_dict() == {"a": "1", "b": "2"}
        """
    )
    project.record_with()
    project.run().assert_outcomes(passed=1)


def test_the_first_update_gives_no_warning_and_is_compared_with_the_vcrpy_file(
    project, monkeypatch
):
    project.write(ONE_CALL)
    project.record_with()
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["init", "-q"], ["add", "cassettes"], ["commit", "-qm", "a"]):
        subprocess.run([*git, *arguments], check=True)
    monkeypatch.setenv("SAY", "Changed: ")
    project.run("--cassette-mode=update", "-W", "error::UserWarning").assert_outcomes(passed=1)
    printed = command("cassette", "diff", "--git", "HEAD", "--all").stdout
    assert "(new)" not in printed and "- hi" in printed and "+ Changed: hi" in printed
