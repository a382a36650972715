"""The commands that make keys and marked copies."""
