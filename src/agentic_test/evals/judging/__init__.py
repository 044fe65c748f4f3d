"""The models that we ask ourselves, above all the judge."""
