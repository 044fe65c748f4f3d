"""The same POST through each HTTP stack, yielding the answer's chunks as they arrive."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import httpx
import httpx2
import requests
import urllib3

from support.calls import NO_CERTIFICATES


def through_httpx(module):
    @contextmanager
    def send(url, data, headers=None):
        with (
            module.Client(verify=NO_CERTIFICATES) as client,
            client.stream("POST", url, content=data, headers=headers) as response,
        ):
            yield response.iter_bytes()

    return send


@contextmanager
def through_requests(url, data, headers=None):
    with requests.post(url, data=data, headers=headers, stream=True) as response:
        yield response.iter_content(512)


@contextmanager
def through_urllib3(url, data, headers=None):
    with urllib3.PoolManager() as pool:
        response = pool.request("POST", url, body=data, headers=headers, preload_content=False)
        with response:
            yield response.stream()


async def _as_async(chunks):
    for chunk in chunks:
        yield chunk


def stepwise(opener):
    """Drive an async client from a plain test, one chunk at a time."""

    @contextmanager
    def send(url, data, headers=None):
        manager = opener(url, data if isinstance(data, bytes) else _as_async(data), headers)

        async def step(awaitable):
            return await awaitable

        with asyncio.Runner() as runner:
            chunks = aiter(runner.run(step(manager.__aenter__())))
            try:
                yield iter(lambda: runner.run(step(anext(chunks, None))), None)
            finally:
                runner.run(step(manager.__aexit__(None, None, None)))

    return send


def through_async_httpx(module):
    @asynccontextmanager
    async def send(url, data, headers):
        async with (
            module.AsyncClient(verify=NO_CERTIFICATES) as client,
            client.stream("POST", url, content=data, headers=headers) as response,
        ):
            yield response.aiter_bytes()

    return stepwise(send)


@stepwise
@asynccontextmanager
async def through_aiohttp(url, data, headers):
    async with (
        aiohttp.ClientSession() as session,
        session.post(url, data=data, headers=headers) as r,
    ):
        yield r.content.iter_any()


STACKS = {
    "httpx": through_httpx(httpx),
    "httpx2": through_httpx(httpx2),
    "httpx async": through_async_httpx(httpx),
    "httpx2 async": through_async_httpx(httpx2),
    "requests": through_requests,
    "urllib3": through_urllib3,
    "aiohttp": through_aiohttp,
}


def fetch(send, url, data, headers=None):
    with send(url, data, headers) as chunks:
        return b"".join(chunks)
