"""A copy for each licensee: issued with a ledger, or streamed."""
