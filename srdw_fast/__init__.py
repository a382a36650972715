"""Prove ownership of a model, locate tampering and restore the original bit for bit."""
