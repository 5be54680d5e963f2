"""Fits on held-out predictions: threshold, temperature and deferral."""
