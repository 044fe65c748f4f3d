"""`agentic-test drift`."""

import re
from pathlib import Path
from typing import Any

import click

from agentic_test.cli.output import EXISTING, FILE, Amount, Choice, html_option, mode_option


def _headers(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    found = [
        re.fullmatch(r"\s*([\w-]+)\s*[:=]\s*([ -~]*?)\s*", value, re.ASCII) for value in values
    ]
    if not all(found):  # The message must not repeat the value, which may be a key.
        raise click.BadParameter('write it as "Name: value", in ASCII and on one line.')
    return {header[1].lower(): header[2] for header in found if header}


def _url(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(
        r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[^\s?#]*)?", value
    ):
        raise click.BadParameter("write it as https://host/path, and pass a key with --header.")
    return value


@click.command()
@click.argument("paths", nargs=-1, type=EXISTING, metavar="[PATH]...")
@click.option(
    "--model", metavar="[OLD=]NEW", help="Ask this model. The default is the recorded one."
)
@click.option("--base-url", callback=_url, metavar="URL", help="Send the requests here.")
@click.option(
    "--header",
    "headers",
    multiple=True,
    callback=_headers,
    metavar="'NAME: VALUE'",
    help="Add a header.",
)
@click.option("--repeats", type=click.IntRange(1, 10), default=1, help="Times to ask both models.")
@click.option(
    "--judge",
    is_flag=False,
    flag_value="",
    metavar="[NAME]",
    help="Ask a judge whether a new text means the same. The default is the setting.",
)
@click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="Only N steps, chosen at random."
)
@click.option("--seed", type=int, default=0, help="Draw another sample.")
@click.option(
    "--max-cost", type=Amount(0, min_open=True), metavar="DOLLARS", help="Spend no more than this."
)
@click.option("--concurrency", type=click.IntRange(1), default=4, help="Steps side by side.")
@click.option("--retries", type=click.IntRange(0), help="After a rate limit or an outage; 3.")
@click.option(
    "--fail-on",
    type=Choice(["action", "arguments", "meaning", "text", "error"]),
    multiple=True,
    help="Exit 1 on a change of this kind or a more serious one.",
)
@mode_option
@click.option("--json", "json_to", type=FILE, help="Write JSON to this file.")
@html_option
def drift(paths: tuple[Path, ...], **flags: Any) -> None:
    """Send the recorded requests to a live model, and report what it does differently.

    A PATH is a cassette or a folder. No agent and no tool runs, and no cassette changes.
    """
    from agentic_test.cli.drift_execution import DriftFlags, execute

    if (judge := flags["judge"]) and Path(judge).exists():  # A bare --judge stood before a PATH.
        paths, flags["judge"] = (Path(judge), *paths), ""
    raise SystemExit(execute(paths or (Path(),), DriftFlags(**flags)))
