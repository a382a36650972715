"""The message that a copy carries, as the bytes that the marks hold."""

from srdw_fast.errors import InputError

MAX_MESSAGE_BYTES = 1024


def encoded(message: str) -> bytes:
    if not isinstance(message, str):
        raise InputError(f"message must be text, not {type(message).__name__}")
    try:
        data = message.encode()
    except UnicodeError:
        raise InputError(f"message {message!r} is not valid Unicode") from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise InputError(f"message has {len(data):,} bytes in UTF-8; the limit is {MAX_MESSAGE_BYTES:,}")
    return data
