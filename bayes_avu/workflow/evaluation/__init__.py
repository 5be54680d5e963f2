"""Scoring a run on clean, shifted and foreign data."""
