"""The server's main process. It owns the store, the pool and the frontends. No request's tensors pass through it."""
