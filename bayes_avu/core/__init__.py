"""Tensors only: uncertainty, the AvUC loss and predictions."""
