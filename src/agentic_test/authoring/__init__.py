"""Propose new eval cases, and propose fixes to prompts."""
