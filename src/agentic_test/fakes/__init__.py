"""Stand-ins for what a cassette cannot hold: failures, time and side effects."""
