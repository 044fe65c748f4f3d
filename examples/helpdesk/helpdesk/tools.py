"""The tools with side effects."""

import os
import smtplib
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from uuid import UUID, uuid4

import httpx
from pydantic_ai import ModelRetry


@dataclass
class Ticket:
    id: UUID
    subject: str
    opened: datetime


def _database() -> closing[sqlite3.Connection]:
    connection = sqlite3.connect("helpdesk.db", isolation_level=None)
    connection.execute("create table if not exists tickets (id, subject, urgent)")
    return closing(connection)


def open_ticket(subject: str) -> Ticket:
    """Open a support ticket."""
    ticket = Ticket(uuid4(), subject, datetime.now(UTC))
    with _database() as database:
        database.execute("insert into tickets values (?, ?, 0)", (str(ticket.id), subject))
    return ticket


def escalate(ticket_id: UUID) -> str:
    """Mark a ticket as urgent."""
    with _database() as database:
        if not database.execute(
            "update tickets set urgent = 1 where id = ?", (str(ticket_id),)
        ).rowcount:
            raise ModelRetry("There is no such ticket.")
    return "escalated"


def track_parcel(number: str) -> dict[str, str]:
    """Ask the carrier where a parcel is."""
    return httpx.get(f"{os.environ['CARRIER_URL']}/parcels/{number}").json()


def send_email(to: str, text: str) -> str:
    """Send an email to a customer."""
    with smtplib.SMTP("127.0.0.1", int(os.environ["SMTP_PORT"]), "localhost") as smtp:
        smtp.sendmail("help@shop.example", to, f"Subject: Your request\n\n{text}")
    return "sent"
