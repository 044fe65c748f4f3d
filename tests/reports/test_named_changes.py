"""A comparison names the cases that changed, and shows an edited prompt."""

from pathlib import Path

from support.command import command, echo_project, report, short

AGENT = """
from support.calls import body, post
import os, types

def reply(message):
    sent = body(message)
    sent["messages"].insert(0, {"role": "system", "content": os.environ["PROMPT"]})
    post(types.SimpleNamespace(url=os.environ["URL"]), sent)
    return message
"""


def test_the_first_sentence_names_the_cases_that_fell_and_rose():
    echo_project([short("broken"), short("mended", passes=False), short("steady")])
    before = report("run", code=1)["id"]
    echo_project([short("broken", passes=False), short("mended"), short("steady")])
    after = report("run", code=1)["id"]
    text = " ".join(command("compare", before, after).stdout.split())
    assert "1 case passed less often: evals/a.json › broken." in text
    assert "1 case passed more often: evals/a.json › mended." in text


def test_an_edited_prompt_is_shown_although_no_result_changed(server):
    echo_project([short("a")], AGENT)
    prompts = "Be brief.", "Be thorough."
    runs = [report("run", "--mode=live", PROMPT=one, URL=server.url)["id"] for one in prompts]
    text = " ".join(command("compare", *runs, "--html", "c.html").stdout.split())
    assert "other prompts, steps or replies: evals/a.json › a." in text
    assert "The system prompt differs" in Path("c.html").read_text()
