"""The service turns requests into calls on the worker pool. Its public face is the command line, HTTP and gRPC."""

__all__: list[str] = []
