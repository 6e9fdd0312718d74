"""Every error that kvscrub raises on purpose."""

import reprlib

_SHORT = reprlib.Repr()
_SHORT.maxlevel = 2
_SHORT.maxstring = _SHORT.maxother = 200


class KVScrubError(Exception):
    """Base of kvscrub's errors. A zeroer's call that raises one has written nothing."""


class InvalidTypeError(KVScrubError, TypeError):
    """An argument is of the wrong kind."""


class InvalidValueError(KVScrubError, ValueError):
    """An argument or a setting has a value that cannot be used, or cannot be used now."""


class UnsafeLayoutError(InvalidValueError):
    """The views cannot be cleared block by block without risk to other blocks."""


class UnsupportedDeviceError(InvalidValueError):
    """No back end is known to be right for the device."""


def describe(value: object) -> str:
    """A `repr` for messages, which stays short and quick however large or deep the value is."""
    try:
        return _SHORT.repr(value)
    except ValueError:
        # Python refuses to print an integer of more than 4,300 digits.
        return f"<{type(value).__name__} too large to print>"


class ReadInterruptedError(KVScrubError, RuntimeError):
    """A reader's way of reading has failed. A new reader has another, with other checksums."""
