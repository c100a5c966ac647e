"""Tensors on the host: their types, the check of a request's inputs, sample inputs, and comparing results."""
