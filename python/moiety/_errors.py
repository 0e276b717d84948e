class Error(Exception):
    """What moiety raises. The message names the file or argument, and the cause."""


class InvalidArgumentError(Error, ValueError):
    """An argument has the wrong shape, type, device or value."""


class BadFileError(Error, OSError):
    """A file is missing, unreadable, malformed, or made for another model."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, but this build, back end or device does not implement it."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the GPU has no memory left."""


class DeviceError(Error, RuntimeError):
    """The GPU or its driver failed."""


class CommunicationError(Error, RuntimeError):
    """Another rank failed, or did not answer in time."""


class AssumptionWarning(UserWarning):
    """An adapter's files could not tell something, and moiety says what it assumed."""


# By moiety::ErrorCode, for the extension.
_IN_ORDER = [InvalidArgumentError, BadFileError, UnsupportedError, OutOfMemoryError, DeviceError, CommunicationError]
BY_CODE = dict(enumerate(_IN_ORDER, 1))
