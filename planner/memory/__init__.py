"""Gives every stored tensor a class, a lifetime and an offset. Kernels own no memory; the runtime supplies it."""
