"""Kernel generation: a group becomes a spec, and a skeleton writes the spec's variants."""
