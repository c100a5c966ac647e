"""ONNX's own operator tests, run through the planner and real kernels."""
