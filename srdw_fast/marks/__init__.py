"""The four marks (digits, fingerprint, record, seal) and what they share. They touch weights only through `ops`.

A model's tensors are numbered in natural name order. Functions that write take a mapping from those numbers to
entries, and leave out whatever the mapping lacks, so a large model can be handled a few tensors at a time.
"""
