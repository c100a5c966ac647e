"""Running and timing a model in the caller's own process, with no workers."""
