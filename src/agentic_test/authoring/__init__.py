"""From a failing eval to the next improvement: propose cases, and propose fixes to prompts."""
