"""The one way to a model that can decide: features, held-out answers, finalize, the model file.

Training, `--from`, `update`, a review job and the 8-bit export differ only in what they hand it.
"""
