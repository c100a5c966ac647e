"""Runs in each process that has requests, and sends them straight to the workers."""
