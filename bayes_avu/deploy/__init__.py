"""From a model to decisions on images: in Python, adapted to a batch, or as an ONNX graph."""
