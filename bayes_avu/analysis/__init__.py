"""The posterior in ArviZ, and plots."""
