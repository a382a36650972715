"""Measurements of the key samples and the core subnetwork."""
