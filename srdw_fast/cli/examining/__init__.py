"""The commands that examine a suspect."""
