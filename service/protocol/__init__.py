"""The Open Inference Protocol with Triton's extensions, as plain functions that know no server."""
