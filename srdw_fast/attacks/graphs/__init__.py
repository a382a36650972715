"""Attacks that follow a network's graph, and so leave what it computes as it was."""
