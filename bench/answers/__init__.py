"""Tracing from answers alone, on real models."""
