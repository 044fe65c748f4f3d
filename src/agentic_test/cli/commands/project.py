"""`agentic-test init`, `validate` and `schema`."""

import json
from pathlib import Path

import click

from agentic_test.cli.flags import EXISTING_FILE, Choice, agent_option
from agentic_test.cli.output import echo, echo_raw
from agentic_test.cli.workflow import own_source, workflow
from agentic_test.evals.files.expectations import keyed_checks
from agentic_test.evals.files.layouts import json_schema
from agentic_test.evals.files.loading import Loader
from agentic_test.project.schema import Settings
from agentic_test.project.settings import find_project

_STARTER = Path(__file__).parents[1] / "starter"
_WORKFLOW = Path(".github/workflows/evals.yml")


def _has_own_agent(folder: Path) -> bool:
    if not (folder / "pyproject.toml").is_file():
        return False
    table = find_project(folder).table
    return "agent" in table or any(name != "Example" for name in table.get("agents", ()))


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--github", is_flag=True, help="Also write a GitHub Actions workflow.")
@click.option("--source", metavar="URL", help="What the workflow's pip installs agentic-test from.")
def init(folder: Path, github: bool, source: str | None) -> None:
    """Write a working example: an agent, an eval file and its recording. Overwrites nothing.

    A project that has an agent of its own gets no example. With --github, neither does one that
    has a pyproject.toml.
    """
    if source and not github:
        raise click.UsageError("--source needs --github.")
    example, settings = _STARTER / "example", Path("pyproject.toml")
    files = {
        path.relative_to(example).with_suffix(""): path.read_bytes()
        for path in sorted(example.rglob("*.in"))
    }
    if _has_own_agent(folder):  # The example's case would be run against it, and fail.
        echo("This project has an agent of its own, so it gets no example.")
        files = {}
    elif github and (folder / settings).exists():  # It lacks the settings that the case needs.
        files = {}
    lacks_source = False
    if github:
        source = source or own_source(folder)
        lacks_source = not source and not (folder / _WORKFLOW).exists()
        files[_WORKFLOW] = workflow(source or "").encode()
    for name, content in files.items():
        target = folder / name
        if target.exists() or target.is_symlink():
            echo(f"kept   {target}")
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        echo(f"wrote  {target}")
    if settings in files and b"tool.agentic-test" not in (folder / settings).read_bytes():
        echo(f"\nAdd this to your pyproject.toml:\n\n{files[settings].decode()}")
    if lacks_source:
        echo(
            "The workflow cannot tell where to get agentic-test. Add it to the project's "
            f"dependencies, or write its git URL after AGENTIC_TEST_SOURCE in {_WORKFLOW}."
        )
    echo("Next: agentic-test run")


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("-e", "globs", multiple=True, metavar="GLOB", help="The same as a PATH.")
@agent_option
@click.option("--mocks", type=EXISTING_FILE, help="The shared mocks.")
def validate(
    paths: tuple[str, ...], globs: tuple[str, ...], agent: str | None, mocks: Path | None
) -> None:
    """Check the settings and the eval files, without importing the agent."""
    cases = Loader(find_project(), agent, mocks).load_all((*paths, *globs))
    echo(f"Valid: {len(cases)} cases in {len({case.file for case in cases})} files.")


@click.command()
@click.argument("of", type=Choice(["eval", "mocks", "settings"]), default="eval")
def schema(of: str) -> None:
    """Print the JSON Schema of eval files, mocks files or the settings."""
    if of == "settings":
        found = Settings.model_json_schema()
    elif of == "mocks":
        found = json_schema(of)
    else:
        found = json_schema(of, keyed_checks(find_project()))
    echo_raw(json.dumps(found, indent=1))
