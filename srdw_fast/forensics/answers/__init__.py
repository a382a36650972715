"""Tracing a served model from its answers alone."""
