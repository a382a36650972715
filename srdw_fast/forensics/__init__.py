"""Suspects: examining them, tracing their licensees, settling disputes, and the report page."""
