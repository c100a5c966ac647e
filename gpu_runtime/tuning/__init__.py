"""Measuring on a device: the tuner, the profiler, and the device's roofline."""
