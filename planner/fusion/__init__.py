"""Fusion: sorts the graph's components into groups, each of which becomes one kernel."""
