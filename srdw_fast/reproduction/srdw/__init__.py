"""The SRDW paper's experiments (its section 6), and the further attacks that we test."""
