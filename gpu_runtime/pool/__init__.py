"""The supervising side: the pool of workers, and the client that sends them requests."""
