"""The fingerprint: its pattern, how hard it is pushed, and the payloads that share its weights."""
