"""Corpora as they ship: annotations, their text and their photos."""
