"""Record the cassettes of examples/helpdesk against scripted servers on loopback.

Give a folder to record a copy of the example there instead. Any further arguments go to `run`.
"""

import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import uvicorn
from support.environment import OFFLINE
from support.loopback import Loopback, as_json, ask, messages_of

EXAMPLE = Path(__file__).parents[1] / "examples" / "helpdesk"
TOPICS = ("return", "deliver", "password")


def plan(question, results):
    """The tools that the scripted model calls, one after the other."""
    if question.startswith("Where"):
        yield ask("get_order", "1", order="1042")
        yield ask("track_parcel", "2", number=results[0]["parcel"])
    elif "broken" in question:
        yield ask("open_ticket", "1", subject="Broken teapot")
        yield ask("escalate", "2", ticket_id=results[0]["id"])
        yield ask("send_email", "3", to="ann@shop.example", text="We are on it.")
    elif question.startswith("Refund"):
        yield ask("ask_billing", "1", request="Please refund 1042.")
    elif question.startswith("Please refund"):
        yield ask("refund", "b1", order="1042")
    elif "greeting" not in question:
        yield ask("search_articles", "1", query=question)


def judge(question):
    """A sentence is supported if the evidence has it, word for word."""
    evidence, _, answer = question.partition("<answer_sentences>")
    sentences = re.findall(r"^(\d+)\. (?:Here is what I found: )?(.*)", answer, re.M)
    verdicts = [
        {"number": int(number), "verdict": "supported" if text in evidence else "unsupported"}
        for number, text in sentences
    ]
    return json.dumps({"sentences": verdicts})


def answer(request):
    if "/parcels/" in request.url:
        return as_json({"status": "in Oslo"})
    if request.url.endswith("/embeddings"):
        vectors = (
            [float(topic in text.lower()) for topic in TOPICS]
            for text in request.body.value["input"]
        )
        return as_json({"data": [{"index": n, "embedding": v} for n, v in enumerate(vectors)]})
    messages = messages_of(request)
    if "<answer_sentences>" in messages[-1].text:
        return judge(messages[-1].text)
    results = [result.value for message in messages for result in message.results]
    calls = plan(next(message.text for message in messages if message.role == "user"), results)
    following = next((call for number, call in enumerate(calls) if number == len(results)), None)
    if results and b"postage" in request.data and request.body.value["model"].endswith("nano"):
        return f"{results[-1]} We pay the postage."
    return following or (f"Here is what I found: {results[-1]}" if results else "Good morning.")


class Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.lower().startswith(b"data"):
                self.wfile.write(b"354 go on\r\n")
                next(line for line in self.rfile if line == b".\r\n")
            self.wfile.write(b"221 bye\r\n" if line.lower().startswith(b"quit") else b"250 ok\r\n")


def main(folder, *flags):
    sys.path.insert(0, str(folder))
    from helpdesk.mcp_servers import payments

    listener, smtp = (
        socket.create_server(("127.0.0.1", 0)),
        socketserver.TCPServer(("127.0.0.1", 0), Smtp),
    )
    web = uvicorn.Server(uvicorn.Config(payments.streamable_http_app(), log_level="error"))
    for serve in (smtp.serve_forever, lambda: web.run([listener])):
        threading.Thread(target=serve, daemon=True).start()
    for cassettes in list(folder.rglob("cassettes")):
        shutil.rmtree(cassettes)
    with Loopback(answer) as model:
        variables = {
            "OPENAI_BASE_URL": f"{model.url}/v1",
            "OPENAI_API_KEY": "dummy",
            "CI": "",
            "CARRIER_URL": model.url,
            "SMTP_PORT": str(smtp.server_address[1]),
            "PAYMENTS_URL": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp",
        }
        for command in (["pytest", "-q"], ["agentic_test", "run", "--format", "text", *flags]):
            subprocess.run(
                [sys.executable, "-m", *command],
                cwd=folder,
                env=os.environ | OFFLINE | variables,
                check=True,
            )
    (folder / "helpdesk.db").unlink()
    shutil.rmtree(folder / ".agentic-test")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute() if sys.argv[1:] else EXAMPLE, *sys.argv[2:])
