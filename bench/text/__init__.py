"""Texts and pictures through a real server, beside sentence-transformers and transformers."""
