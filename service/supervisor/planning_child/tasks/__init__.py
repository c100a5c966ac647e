"""Works out a model's task from the files that came with it, and plans it."""
