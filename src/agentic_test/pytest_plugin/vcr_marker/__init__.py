"""The setting `vcr_marker`: stand in for pytest-recording and pytest-vcr."""
