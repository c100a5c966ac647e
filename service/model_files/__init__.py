"""A model's files on this machine: a frontend receives them, and the supervisor plans and stores them."""
