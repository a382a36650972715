"""The speed and memory of every operation, beside its peers. `python -m bench` runs it."""
