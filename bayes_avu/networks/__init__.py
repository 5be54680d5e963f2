"""Any `nn.Module`, run with other weights in place of its own, and left as it was."""
