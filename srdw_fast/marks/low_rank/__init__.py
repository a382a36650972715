"""The low-rank pattern: a second fingerprint, inside the leading directions of a fine-tune's update to its base."""
