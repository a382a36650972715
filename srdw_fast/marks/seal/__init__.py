"""The seal: a tag in each block of weights, and a directory of the tensors."""
