"""Runs in the process that owns the workers: it starts, watches and replaces them, and assigns their models."""
