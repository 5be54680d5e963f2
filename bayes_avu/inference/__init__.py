"""Pyro: a Bayesian network, with its prior, its guide and its likelihood, and the ELBO."""
