"""The errors that the library raises on purpose. The command line prints each as one line."""


class SrdwError(Exception):
    """Base of every error that srdw_fast raises on purpose."""


class InputError(SrdwError, ValueError):
    """An argument, tensor or file breaks a rule. Nothing was changed."""


class UnknownFormatError(InputError):
    """The weights are in a format that cannot be read. For a suspect, that makes the verdict "inconclusive"."""


class NoRoomError(InputError):
    """Too few weights were free to move for the fingerprint's message or payload to read back."""


class WrongReceiptError(InputError):
    """The receipt belongs to another model or copy."""


class RestoreError(SrdwError, ValueError):
    """The original cannot be had from this model with this key and receipt. Nothing was changed."""


class MarkWarning(UserWarning):
    """Base of the warnings that a model could not take every mark."""


class ReceiptRequiredWarning(MarkWarning):
    """The model had no room for its record, so only the receipt can restore the original."""


class NoFingerprintWarning(MarkWarning):
    """The model, or one of its parts, was too small for a fingerprint, so its marks will not survive fine-tuning."""


def first_line(error: Exception, limit: int | None = 200) -> str:
    """What another library's error says, in a form that fits into one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:limit]
