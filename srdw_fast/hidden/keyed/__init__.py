"""The keyed model: a number that only the key's holder can write or read, in a tile that shows its own geometry."""
