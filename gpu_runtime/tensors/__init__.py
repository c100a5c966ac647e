"""Tensors on the host: their types, the check of a request's inputs, and comparing results."""
