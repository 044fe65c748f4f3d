"""Lets `python -m agentic_test` run the command."""

from agentic_test.cli import main

main(prog_name="agentic-test")
