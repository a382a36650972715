"""Protection of checkpoints on disk: marked outputs, signed manifests, a copy for each licensee, and tracing."""
