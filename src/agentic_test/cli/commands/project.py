"""`agentic-test init`, `validate` and `schema`."""

import json
from pathlib import Path

import click

from agentic_test.cli.flags import EXISTING_FILE, Choice, agent_option
from agentic_test.cli.output import echo, echo_raw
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
def init(folder: Path, github: bool) -> None:
    """Write a working example: an agent, an eval file and its recording. Overwrites nothing.

    A project that has an agent of its own gets no example, so there it only writes the workflow.
    """
    example = _STARTER / "example"
    sources = {p.relative_to(example).with_suffix(""): p for p in sorted(example.rglob("*.in"))}
    if _has_own_agent(folder):  # The example's case would be run against it, and fail.
        echo("This project has an agent of its own, so it gets no example.")
        sources = {}
    if github:
        sources[_WORKFLOW] = _STARTER / "workflow.yml.in"
    for name, source in sources.items():
        target = folder / name
        if target.exists() or target.is_symlink():
            echo(f"kept   {target}")
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read_bytes())
        echo(f"wrote  {target}")
    if b"tool.agentic-test" not in (folder / "pyproject.toml").read_bytes():
        settings = sources[Path("pyproject.toml")].read_text("utf-8")
        echo(f"\nAdd this to your pyproject.toml:\n\n{settings}")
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
