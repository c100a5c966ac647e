"""The service turns requests into calls on the worker pool. Its public face is the command line, HTTP and gRPC.

`supervisor/` and `frontend/` each hold what one kind of process runs, and neither imports the other. Model files are
parsed in a third, `supervisor/planning_child/`. The rest is shared, or belongs to the command line.
"""

__all__: list[str] = []
