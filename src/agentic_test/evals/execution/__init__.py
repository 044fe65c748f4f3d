"""Run attempts: schedule them, watch each one, and build its result."""
