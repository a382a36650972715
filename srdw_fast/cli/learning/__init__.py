"""The commands that run or train an image classifier."""
