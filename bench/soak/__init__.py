"""The soak test. See `__main__`."""
