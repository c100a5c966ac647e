"""The planner's language: one scalar expression type, and tensors defined by a few primitives over it."""
