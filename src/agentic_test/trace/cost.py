"""What model calls cost in US dollars, by the prices that genai-prices ships."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache, lru_cache
from typing import Any

from agentic_test.dialects.base import Dialect
from agentic_test.dialects.conversation import Usage
from agentic_test.dialects.json_access import Json, at, text
from agentic_test.errors import NoPriceError
from agentic_test.trace.observed import ObservedCall

NEEDS_EXTRA = 'prices need the "cost" extra, which installs genai-prices'


@cache
def has_prices() -> bool:
    """Whether genai-prices is installed."""
    try:
        import genai_prices  # noqa: F401
    except ImportError:
        return False
    return True


@lru_cache(maxsize=256)
def _listing(model: str, url: str, providers: tuple[str | None, ...]) -> Any:
    """The model's price from the provider at the URL, or else from the first of these."""
    from genai_prices import Usage, calc_price

    with suppress(LookupError, ValueError):
        if url:
            return calc_price(Usage(), model, provider_api_url=url)
    for provider in providers:
        with suppress(LookupError, ValueError):
            return calc_price(Usage(), model, provider_id=provider)
    return None


def _readings(dialect: Dialect, answer: Json, provider: str) -> Iterator[Any]:
    """genai-prices' readings of the answer's usage, which know of audio, searches and caches."""
    from genai_prices import extract_usage

    for reader, flavour in dialect.usage_formats:
        with suppress(LookupError, ValueError):
            # With a model's name it would look for that model among the reader's own.
            unnamed = {k: v for k, v in answer.items() if k not in ("model", "modelVersion")}
            yield extract_usage(unnamed, provider_id=reader or provider, api_flavor=flavour).usage


def _price(observed: ObservedCall, answer: Json, model: str, tokens: Usage | None) -> float:
    import genai_prices

    dialect = observed.route.dialect
    listing = _listing(model, observed.url, dialect.price_providers(answer, model))
    if listing is None:
        if isinstance(reported := at(answer, "usage", "cost"), int | float):
            return reported  # OpenRouter says what it charged.
        raise NoPriceError(f'no price is known for the model "{model}"')
    usages = list(_readings(dialect, answer, listing.provider.id))[:1]
    if tokens:
        usages.append(genai_prices.Usage(**asdict(tokens)))
    for usage in usages:
        with suppress(ValueError):  # The counts contradict each other.
            return float(listing.model.calc_price(usage, listing.provider).total_price)
    raise NoPriceError("a model call reported no token usage that can be priced")


def cost_of_answer(observed: ObservedCall, model: str, tokens: Usage | None) -> float:
    """The cost of one answered call. Raises NoPriceError."""
    if not has_prices():
        raise NoPriceError(NEEDS_EXTRA)
    dialect = observed.route.dialect
    answer = dialect.answer_in(observed.response) if observed.response else {}
    parts = dialect.billed_parts(answer)
    if len(parts) > 1:
        return sum(_price(observed, part, text(part, "model") or model, None) for part in parts)
    return _price(observed, answer, model, tokens)


def cost_of_images(calls: Iterable[ObservedCall]) -> float:
    """The cost of the calls that make images and report their usage. Raises NoPriceError."""
    costs = []
    for call in calls:
        is_image = call.route.operation.startswith("images/") and not call.is_service_call
        if is_image and call.answered and call.response and "usage" in call.response.body.fields:
            model = call.route.model or text(call.request.fields, "model")
            costs.append(cost_of_answer(call, model, None))
    return sum(costs)
