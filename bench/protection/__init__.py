"""Measures protection on real models. Each module prints the tables of docs/results/protection.md."""
