"""Attacks that derive a new language model from one that is built like Llama."""
