"""Score an agent's behaviour: cases, checks, the judge, the runner and the gate."""
