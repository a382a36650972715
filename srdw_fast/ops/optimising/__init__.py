"""The masked optimisers."""
