"""The web service. It keeps one agent, and its MCP session, for as long as it runs."""

from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from helpdesk.agent import make_agent


class Question(BaseModel):
    text: str


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with make_agent() as app.state.agent:
        app.state.greeting = (await app.state.agent.run("Write today's greeting.")).output
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/ask")
async def ask(question: Question) -> dict[str, str]:
    result = await app.state.agent.run(question.text)
    return {"greeting": app.state.greeting, "answer": result.output}


@app.post("/stream")
async def stream(question: Question) -> StreamingResponse:
    async def pieces():
        async with app.state.agent.run_stream(question.text) as result:
            async for piece in result.stream_text(delta=True):
                yield piece

    return StreamingResponse(pieces())
