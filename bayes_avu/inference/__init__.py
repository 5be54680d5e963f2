"""Pyro: the Bayesian classifier, its ELBO, and prediction from posterior draws."""
