"""Pyro: the Bayesian classifier and its ELBO."""
