"""The results of checks, trials, cases and suites, and the gate that reads them."""
