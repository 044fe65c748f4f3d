"""A loopback model with a latency and a rate limit, for another process to call.

Its arguments are the latency in seconds, the requests allowed each second (0 for no limit), and
"bucket" or "window" for how it counts them. It prints its port.
"""

import asyncio
import json
import sys
import time

ANSWER = {
    "id": "c",
    "object": "chat.completion",
    "created": 1,
    "model": "m",
    "choices": [
        {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "yes"}}
    ],
    "usage": {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6},
}


def response(status, body, headers=""):
    data = json.dumps(body)
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\n{headers}"
    return f"{head}content-length: {len(data)}\r\n\r\n{data}".encode()


OK = response("200 OK", ANSWER)
LIMITED = response(
    "429 Too Many Requests",
    {"error": {"message": "Slow down.", "code": "rate_limit_exceeded"}},
    "retry-after: 1\r\n",
)


async def main(latency, rate, kind):
    left, last = rate, time.monotonic()

    def is_allowed():
        nonlocal left, last
        now = time.monotonic()
        passed = now - last if kind == "bucket" else int(now) - int(last)
        left, last = min(rate, left + passed * rate), now
        if left < 1:
            return not rate
        left -= 1
        return True

    async def serve(reader, writer):
        try:
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                if allowed := is_allowed():
                    await asyncio.sleep(latency)
                writer.write(OK if allowed else LIMITED)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]), float(sys.argv[2]), sys.argv[3]))
