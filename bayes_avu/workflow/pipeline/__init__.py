"""The one way to a model that can decide: features, a head, held-out answers, and `refit`."""
