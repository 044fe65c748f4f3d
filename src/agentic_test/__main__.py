from agentic_test.cli import main

main(prog_name="agentic-test")
