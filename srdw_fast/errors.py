"""The errors that the library raises on purpose. The command line prints each as one line."""


class SrdwError(Exception):
    """Base of every error that srdw_fast raises on purpose."""


class InputError(SrdwError, ValueError):
    """An argument, tensor or file breaks a rule. Nothing was changed."""
