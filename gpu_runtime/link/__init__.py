"""What the pool's processes have in common: messages, the layout of a request in shared memory, and the board."""
