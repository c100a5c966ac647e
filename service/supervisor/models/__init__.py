"""A model's way from uploaded bytes to a version that serves."""
