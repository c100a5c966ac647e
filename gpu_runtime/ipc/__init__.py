"""Inter-process communication: messages, where a request lies in shared memory, and the workers' status table."""
