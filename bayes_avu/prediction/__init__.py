"""From a source of draws to logits, features and decisions."""
