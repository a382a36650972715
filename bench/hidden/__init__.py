"""The commands behind docs/results/hidden.md."""
