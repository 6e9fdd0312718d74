"""Every error that kvscrub raises on purpose."""


class KVScrubError(Exception):
    """Base of kvscrub's errors. A call that raises one has written nothing."""


class InvalidTypeError(KVScrubError, TypeError):
    """An argument is of the wrong kind."""


class InvalidValueError(KVScrubError, ValueError):
    """An argument or a setting has a value that cannot be used, or cannot be used now."""


class UnsafeLayoutError(InvalidValueError):
    """The views cannot be cleared block by block without risk to other blocks."""


class UnsupportedDeviceError(InvalidValueError):
    """No back end is known to be right for the device."""
