"""The results of checks, attempts, cases and suites, and the gate that reads them."""
