from openai import OpenAI


def handle(request: str) -> str:
    """A second agent, which decides on returns."""
    prompt = "You decide on returns. They are free within 30 days."
    return (
        OpenAI()
        .responses.create(model="gpt-5-mini", instructions=prompt, input=request)
        .output_text
    )
