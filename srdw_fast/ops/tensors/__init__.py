"""Tensors as the kernels see them: entries, tables of them, and their memory."""
