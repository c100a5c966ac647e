"""ONNX operators, each one short function onto the primitives. Importing a module registers its operators."""

from planner.operators import convolution, elementwise, indexing, layout, linear, normalization, reduction

__all__ = ["convolution", "elementwise", "indexing", "layout", "linear", "normalization", "reduction"]
