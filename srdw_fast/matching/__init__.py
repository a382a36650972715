"""Finds a marked model's matrices in a disguised suspect. `locators` lists the ways in which it looks.

Nothing here is given the key. So, for a suspect that is independent of the key, whatever is put together from it is
independent too, and the fingerprint's p-value holds.
"""
