"""A model's way from uploaded bytes to a version that serves. All of this runs in the supervisor or its children."""
