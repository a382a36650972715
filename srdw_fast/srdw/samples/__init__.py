"""The key samples: how they are drawn, shaped and stored."""
