"""Every feature as a user calls it, beside the least that its work could take."""
