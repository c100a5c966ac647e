"""Hand-written kernel forms. Each module fills the holes of a template, and declares its tuning space beside it."""
