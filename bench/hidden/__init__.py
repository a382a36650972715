"""The commands behind docs/hidden-results.md."""
