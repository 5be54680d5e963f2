"""The commands' work: recipes, runs, training, evaluation, updates and the report."""
