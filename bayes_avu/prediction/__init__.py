"""From a model to logits: draws, BatchNorm statistics, fast paths and sequential stopping."""
