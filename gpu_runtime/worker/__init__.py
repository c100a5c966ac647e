"""A worker is a process that owns one device: it queues requests, batches them onto lanes, and manages memory."""
