"""Questions that recordings and labels can answer, apart from running evals."""
