"""Drives the stages, from a file to a checked plan, and decides what holds for a whole model: bounds and batching."""
