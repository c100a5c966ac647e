"""Refits the cost models by which the planner ranks the tilings of a tensor-core product."""
