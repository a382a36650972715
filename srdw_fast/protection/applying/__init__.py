"""Putting the marks on a model: the options, the study of the original, and the order of the marks."""
