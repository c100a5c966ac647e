"""The telemetry that the supervisor and the frontends share: logging, and the series behind the metrics."""
