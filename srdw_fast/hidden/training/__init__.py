"""Training a codec."""
