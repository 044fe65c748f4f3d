"""A small project, described by words, and the source files that the words stand for.

To add a part, put its word in one of these lists, and use it below or in `app/`.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from model.world import WRONG

HERE = Path(__file__).parent

# Each is a file in `frameworks/`, with the modules that the fork server imports for it.
FRAMEWORKS = {
    "loop": ("loop.py", []),
    "pydantic-ai": ("with_pydantic_ai.py", ["pydantic_ai.models.openai"]),
    "langgraph": ("with_langgraph.py", ["langchain_openai", "langgraph.prebuilt"]),
    "openai-agents": ("with_openai_agents.py", ["agents"]),
    "agno": ("with_agno.py", ["agno.agent", "agno.models.openai"]),
    "code": ("in_code.py", []),
}
# With `recorded-` in front, the tool is in the setting `tools`, and with `run-` in `run_tools`.
TOOLS = ["sync", "async", "concurrent", "raising", "slow", "stateful", "service"]
# Each fixture depends on the next wider one. Evals have only `session`, as the setting `setup`.
SCOPES = ["session", "package", "module", "class", "function"]
EXTRAS = [
    "evals",  # Eval files and `agentic-test run`, in place of pytest.
    "repeats",  # Two attempts at each case.
    "dataset",  # The cases are rows, and the banned words are a list as pandas writes it.
    "lenient",  # The gate's bound lets every case fail.
    "approval",  # Each case waits for a person before it asks the model.
    "image",  # Each case sends an image, which changes with the prompt.
    "mcp",
    "shared",  # Embeddings, in a shared file.
    "mask",  # One test has the date in its question, and a mask in its marker.
    "forgiving",  # The application catches every error, and says sorry.
    "secret",  # The system prompt holds a token.
    "stream",
]

FOLDERS = ["billing", "shipping"]
FIRST_TESTS = (("discount", "billing"), ("invoice", "billing"), ("route", "shipping"))
TEST_WITH_DATED_DOCUMENTS = "discount"
TEST_WITH_MASK = "invoice"


@dataclass(frozen=True)
class Project:
    """A test keeps one word as its identity, however it is renamed.

    A *unit* is what has a verdict: a test, a case, or a fixture that several of them share.
    """

    parts: frozenset
    tests: tuple = FIRST_TESTS
    edits: frozenset = frozenset()  # "prompt", "fixtures", "tools", or a test for its question.
    renames: tuple = ()  # A test, or a folder for the module in it, once for each rename.

    def __post_init__(self):
        known = {*FRAMEWORKS, *SCOPES, *EXTRAS}.union(*map(_forms_of, TOOLS))
        assert self.parts <= known, f"Unknown parts: {sorted(self.parts - known)}"

    @property
    def framework(self):
        return next((name for name in FRAMEWORKS if name in self.parts), "loop")

    @property
    def evals(self):
        return "evals" in self.parts

    @property
    def is_lenient(self):
        return self.evals and "lenient" in self.parts

    @property
    def recorded_tools(self):
        return [tool for tool in TOOLS if f"recorded-{tool}" in self.parts]

    @property
    def unrecorded_tools(self):
        return [tool for tool in TOOLS if tool in self.parts]

    @property
    def run_tools(self):
        return [tool for tool in TOOLS if f"run-{tool}" in self.parts]

    @property
    def scopes(self):
        if self.evals:
            return [scope for scope in ["session"] if scope in self.parts]
        return [scope for scope in SCOPES if scope in self.parts]

    def edited(self, what):
        """A second edit of the same thing undoes the first."""
        return replace(self, edits=self.edits ^ {what})

    def renamed(self, what):
        return replace(self, renames=(*self.renames, what))

    def with_test(self, test, folder):
        return replace(self, tests=tuple((dict(self.tests) | {test: folder}).items()))

    def merged(self, ours, theirs):
        """This project with the added tests and the edits of two branches."""
        tests = dict(theirs.tests) | dict(ours.tests)
        changes = (self.edits ^ ours.edits) | (self.edits ^ theirs.edits)
        return replace(self, tests=tuple(tests.items()), edits=self.edits ^ changes)

    def tests_in(self, only=None):
        """All tests, or those that a test's or a folder's name selects."""
        return [test for test, folder in self.tests if only in (None, test, folder)]

    def fixtures_of(self, test):
        """The shared fixtures that a test uses."""
        folder = dict(self.tests)[test]
        return [_fixture_name(scope, folder) for scope in self.scopes if scope != "function"]

    def units(self, only=None):
        tests = self.tests_in(only)
        return {*tests, *(fixture for test in tests for fixture in self.fixtures_of(test))}

    def group_of(self, unit):
        """The units whose recordings depend on each other, this one included."""
        if "session" in self.scopes:
            return self.units()
        for folder in FOLDERS:
            if unit in self.units(folder) and set(self.scopes) - {"function"}:
                return self.units(folder)
        return {unit}

    def topics(self):
        """The conversations of a whole run."""
        tests = self.tests_in()
        fixtures = sorted(self.units() - set(tests)) + tests * ("function" in self.scopes)
        phases = ["set-up"] + ["teardown"] * (not self.evals)
        return tests + [f"{fixture}/{phase}" for fixture in fixtures for phase in phases]

    def code_of(self, unit):
        """The edits that may change a unit's requests."""
        return self.edits & {"prompt", "fixtures", "tools", unit}

    def path_of(self, folder):
        name = folder + self._suffix(folder)
        if self.evals:
            return f"evals/{name}.yaml"
        return f"tests/{folder}/test_{name}.py"

    def files(self):
        """The text of each source file, by path."""
        files = {file.name: file.read_text() for file in (HERE / "app").glob("*.py")}
        files["agent.py"] = (HERE / "frameworks" / FRAMEWORKS[self.framework][0]).read_text()
        files["tools.py"] = files["tools.py"].replace("original", self._wording("tools"))
        files["choices.py"] = self._choices()
        files["pyproject.toml"] = self._settings()
        if self.evals:
            for folder in FOLDERS:
                files |= self._eval_files(folder)
            return files
        files["tests/conftest.py"] = _IMPORTS + self._fixture("session", "")
        for folder in FOLDERS:
            files[f"tests/{folder}/__init__.py"] = ""
            files[f"tests/{folder}/conftest.py"] = _IMPORTS + self._fixture("package", folder)
            files[self.path_of(folder)] = self._test_module(folder)
        return files

    def _wording(self, what):
        if what in self.edits:
            return "edited"
        return "original"

    def _suffix(self, what):
        return "_renamed" * self.renames.count(what)

    def _choices(self):
        values = {
            "PARTS": sorted(self.parts),
            "TOOLS": [f"{tool}_tool" for tool in TOOLS if _forms_of(tool) & self.parts],
            "PROMPT": f"You work in the {self._wording('prompt')} shop.",
            "FIXTURE_QUESTION": f"Give the {self._wording('fixtures')} summary.",
            "QUESTIONS": {test: f"The {self._wording(test)} question." for test in self.tests_in()},
            "TEST_WITH_DATED_DOCUMENTS": TEST_WITH_DATED_DOCUMENTS,
        }
        return "".join(f"{name} = {value!r}\n" for name, value in values.items())

    def _settings(self):
        module = "tools:" * (self.framework in ("loop", "code"))
        chosen = {"tools": self.recorded_tools, "run_tools": self.run_tools}
        settings = {key: [f"{module}{tool}_tool" for tool in chosen[key]] for key in chosen}
        if "mcp" in self.parts:
            settings["mcp"] = True
        if "shared" in self.parts:
            settings["shared"] = "cassettes/shared.json"
        if self.evals:
            settings |= {"agent": "shop:answer_case", "retries": 0}
        if self.evals and self.scopes:
            settings["setup"] = "shop:set_up_evals"
        lines = ["[tool.pytest.ini_options]", 'pythonpath = ["."]', "[tool.agentic-test]"]
        lines += [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
        return "\n".join(lines) + "\n"

    def _eval_files(self, folder):
        rows = [(test + self._suffix(test), test, WRONG) for test in self.tests_in(folder)]
        files, common = {}, {"repeats": 1 + ("repeats" in self.parts)}
        if "dataset" in self.parts:
            lines = [f"{name},{test},\"['{word}', 'unheard']\"\n" for name, test, word in rows]
            files[f"evals/{folder}.csv"] = "title,topic,banned\n" + "".join(lines)
            rows, common["dataset"] = [("{{title}}", "{{topic}}", "{{banned}}")], f"{folder}.csv"
        cases = [
            {"name": name, "messages": self._messages(text), "expect": {"not_contains": banned}}
            | common
            for name, text, banned in rows
        ]
        document = {"tests": cases}
        if tools := self.recorded_tools + self.run_tools:
            # However the model asks for them, these runs must count, live and in replay.
            ran = [{"name": f"{tool}_tool", "ran": True} for tool in tools]
            document["defaults"] = {"expect": {"called_tool": ran}}
        files["evals/photo.gif"] = "GIF89a" + self._wording("prompt") * 60
        return files | {self.path_of(folder): json.dumps(document, indent=1)}

    def _messages(self, text):
        first = {"text": text}
        if "image" in self.parts:
            first["images"] = ["photo.gif"]
        if "approval" in self.parts:
            return [first | {"expect": {"status": "paused"}}, {"approve": True}]
        return [first]

    def _fixture(self, scope, folder):
        if scope not in self.scopes:
            return ""
        wider = [f"{other}_answer" for other in self.scopes[: self.scopes.index(scope)]][-1:]
        name = repr(_fixture_name(scope, folder))
        if scope == "function":
            name = "request.node.name.split('_')[1]"
        return (
            f"\n@pytest.fixture(scope={scope!r})\n"
            f"def {scope}_answer({', '.join(['request', *wider])}):\n"
            f"    yield from shop.fixture({', '.join([name, *wider])})\n"
        )

    def _test_module(self, folder):
        text = _IMPORTS
        for scope in ("module", "class", "function"):
            text += self._fixture(scope, folder)
        indent, receiver = "", []
        if "class" in self.scopes:
            text += "\nclass TestShop:"
            indent, receiver = "    ", ["self"]
        fixture = [f"{scope}_answer" for scope in self.scopes[-1:]]
        for test in self.tests_in(folder):
            marker, context = "", list(fixture)
            if "mask" in self.parts and test == TEST_WITH_MASK:
                marker = "(mask=[masks.DATES])"
                context.append("' Today is ' + os.environ['TODAY']")
            lines = [
                f"@pytest.mark.cassette{marker}",
                f"def test_{test}{self._suffix(test)}({', '.join(receiver + fixture)}):",
                f"    assert {WRONG!r} not in shop.ask({test!r}, {' + '.join(context)})",
            ]
            text += "\n" + "".join(f"{indent}{line}\n" for line in lines)
        return text


_IMPORTS = "import os\n\nimport pytest\nimport shop\n\nfrom agentic_test import masks\n"


def _forms_of(tool):
    return {tool, f"recorded-{tool}", f"run-{tool}"}


def _fixture_name(scope, folder):
    if scope == "session":
        return scope
    return f"{folder}-{scope}"
