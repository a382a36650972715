"""Quantised leaks, as the real tools write them: whether they are traced, and how quickly."""
