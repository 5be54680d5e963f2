"""Recipes, training, evaluation and the report."""
