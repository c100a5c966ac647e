"""Texts and pictures in, vectors and scores out: what the task routes do, whatever their wire format."""
