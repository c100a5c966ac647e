"""Import: from an ONNX file to a graph of primitives with symbolic shapes."""
