"""The engine runs plans on one device, in this process: weights, kernel arguments, chains and lanes."""
