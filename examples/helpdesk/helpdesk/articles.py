"""Search the help articles by meaning. The index is built on first use."""

from openai import AsyncOpenAI

ARTICLES = (
    "Returns: you can return any item within 30 days.",
    "Delivery: parcels arrive in 2 to 4 working days.",
    "Passwords: reset yours from the sign-in page.",
)
_index: list[list[float]] = []


async def _embed(texts: list[str]) -> list[list[float]]:
    async with AsyncOpenAI() as client:
        answer = await client.embeddings.create(
            model="text-embedding-3-small", input=texts, encoding_format="float"
        )
    return [item.embedding for item in answer.data]


async def search_articles(query: str) -> str:
    """Find the help article that fits a question best."""
    if not _index:
        _index[:] = await _embed(list(ARTICLES))
    (wanted,) = await _embed([query])
    scores = [sum(a * b for a, b in zip(wanted, vector, strict=True)) for vector in _index]
    return ARTICLES[scores.index(max(scores))]
