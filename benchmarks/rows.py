"""`agentic-test run` replaying a dataset through the openai SDK, against answers from memory."""

import json
import os
import re
import statistics
import subprocess
import sys

from support.loopback import Loopback, ask, in_dialect
from timing import table

ROWS = 5000
FIRST_ORDER = 70_000_000
AGENT = """
import json

import openai

CLIENT = openai.OpenAI()
PROMPT = "You help a shop's customers. Look an order up before you say anything about it."
ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
TOOLS = [{"type": "function", "function": {"name": "get_order", "parameters": ORDER}}]


def get_order(order):
    return {"order": order, "status": "shipped", "carrier": "DHL"}


def ask_model(messages):
    answer = CLIENT.chat.completions.create(model="gpt-5-mini", messages=messages, tools=TOOLS)
    return answer.choices[0].message


def reply(message):
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": message}]
    while (answer := ask_model(messages)).tool_calls:
        messages.append(answer.model_dump(exclude_none=True))
        for call in answer.tool_calls:
            result = json.dumps(get_order(**json.loads(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return answer.content
"""
SETTINGS = """
[tool.agentic-test]
agent = "shop:reply"
tools = ["shop:get_order"]
"""
EVALS = """
tests:
  - dataset: rows.csv
    expect:
      status: replied
      tools: [get_order]
      contains: ["{{target}}"]
      max_steps: 3
"""
# The same agent and rows. Its client has the answers mounted on it, in the order of the calls.
FLOOR = """
import csv
import httpx2, openai

answers = iter(open("answers.jsonl", "rb").readlines())
head = {"content-type": "application/json"}
memory = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=head, content=next(answers)))
Client = openai.OpenAI
openai.OpenAI = lambda: Client(http_client=httpx2.Client(mounts={"all://": memory}))
import shop

for row in csv.DictReader(open("evals/rows.csv")):
    assert row["target"] in shop.reply(row["input"])
"""
RUN = ("-m", "agentic_test", "run", "--mode")


def model(request):
    if request.body.fields["messages"][-1]["role"] == "tool":
        return f"Order {FIRST_ORDER} has shipped with DHL."
    return ask("get_order", order=str(FIRST_ORDER))


def process(folder, url, *arguments):
    """The seconds of CPU and the peak megabytes of a Python process."""
    environment = os.environ | {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "sk-dummy-0123456",
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with (folder / "output.txt").open("w") as output:
        started = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(started.pid, 0)
    assert status == 0, (folder / "output.txt").read_text()[-2000:]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_rows(folder, rows):
    lines = [
        f"r{n},Where is order {FIRST_ORDER + n}?,{FIRST_ORDER + n},tag{n % 9}\n"
        for n in range(rows)
    ]
    (folder / "evals/rows.csv").write_text("id,input,target,tags\n" + "".join(lines))


def of_row(text, number):
    """The first row's take or answers, with another row's order and numbers of tokens."""
    text = text.replace(str(FIRST_ORDER), str(FIRST_ORDER + number))
    return re.sub(
        r'((?:prompt|total)_tokens": )(\d+)', lambda m: f"{m[1]}{int(m[2]) + number}", text
    )


def project(folder, rows):
    """Write a project in which each row asks for another order. Returns the model's URL.

    One row is recorded, and its take and its answers are copied for the others.
    """
    (folder / "evals").mkdir(parents=True)
    (folder / "shop.py").write_text(AGENT)
    (folder / "pyproject.toml").write_text(SETTINGS)
    (folder / "evals/orders.yaml").write_text(EVALS)
    write_rows(folder, 1)
    with Loopback(model) as server:
        process(folder, server.url, *RUN, "record")
    bodies = (in_dialect(request, model(request)).body for request in server.requests)
    answers = "".join(json.dumps(json.loads(body)) + "\n" for body in bodies)
    (first,) = folder.glob("cassettes/*/r0/take-1.json")
    take = first.read_text()
    write_rows(folder, rows)
    with (folder / "answers.jsonl").open("w") as file:
        for n in range(rows):
            (first.parents[1] / f"r{n}").mkdir(exist_ok=True)
            (first.parents[1] / f"r{n}" / first.name).write_text(of_row(take, n))
            file.write(of_row(answers, n))
    return server.url


def replay(folder, rows, rounds):
    """The median CPU and memory of replaying a new project."""
    url = project(folder, rows)
    runs = [process(folder, url, *RUN, "replay") for _ in range(rounds)]
    return map(statistics.median, zip(*runs, strict=True))


def main(folder):
    start_cpu, start_memory = replay(folder / "one", 1, rounds=3)
    small_cpu, small_memory = replay(folder / "small", ROWS // 10, rounds=3)
    url = project(large := folder / "large", ROWS)
    pairs = [
        (*process(large, url, *RUN, "replay"), process(large, url, "-c", FLOOR)[0])
        for _ in range(3)
    ]
    cpu, memory, floor = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(ours / theirs for ours, _, theirs in pairs)
    table(
        f"Replaying {ROWS:,} rows through the openai SDK: the CPU of the whole process",
        ["answered from memory", "agentic-test run", "times the floor"],
        [[f"{floor:.1f} s", f"{cpu:.1f} s", f"{ratio:.2f}"]],
    )
    more_cpu = (cpu - start_cpu) / (small_cpu - start_cpu)
    more_memory = (memory - start_memory) / (small_memory - start_memory)
    table(
        f"{ROWS:,} rows against {ROWS // 10:,}",
        ["counting", "times the time", "times the memory"],
        [
            ["the whole process", f"{cpu / small_cpu:.1f}", f"{memory / small_memory:.1f}"],
            ["beyond a run of one row", f"{more_cpu:.1f}", f"{more_memory:.1f}"],
        ],
    )
