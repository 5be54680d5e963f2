"""Labelling a folder with a person, to a known error rate. `docs/review.md` has the method."""
