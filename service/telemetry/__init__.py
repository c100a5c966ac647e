"""What operators see of the server: metrics, logs, timing headers and traces."""
