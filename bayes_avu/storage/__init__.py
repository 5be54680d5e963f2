"""The model file: one safetensors file, with no pickle, that holds all that deciding needs."""

from bayes_avu.storage.model_file import MODEL_FORMAT, load, save

__all__ = ["MODEL_FORMAT", "load", "save"]
