import pytest
from fastapi.testclient import TestClient
from helpdesk.app import app

pytestmark = pytest.mark.cassette


@pytest.fixture(scope="module")
def client():
    with TestClient(app) as client:
        yield client


def ask(client, text):
    return client.post("/ask", json={"text": text}).json()["answer"]


def test_a_question_is_answered_from_the_articles(client):
    assert "30 days" in ask(client, "Can I return a teapot?")


def test_an_answer_is_streamed(client):
    assert "2 to 4" in client.post("/stream", json={"text": "How long is delivery?"}).text


def test_a_parcel_is_tracked(client):
    assert "in Oslo" in ask(client, "Where is order 1042?")


def test_a_complaint_is_escalated_and_confirmed(client, cassette):
    ask(client, "My teapot came broken! I am ann@shop.example.")
    calls = [(call.name, call.ran) for call in cassette.trace.tool_calls]
    assert calls == [("open_ticket", True), ("escalate", True), ("send_email", True)]


def test_billing_refunds_an_order(client):
    assert "receipt" in ask(client, "Refund order 1042.")
