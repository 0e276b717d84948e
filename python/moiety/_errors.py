from collections.abc import Iterator
from contextlib import contextmanager


def _printable(message: object) -> object:
    """Paths, and names from files, may hold characters that a terminal would obey."""
    if not isinstance(message, str):
        return message
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in message)


class Error(Exception):
    """What moiety raises. The message names the file or argument, and the cause."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*map(_printable, arguments))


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
    """An adapter loads, but may not be the one that was meant. The message says what moiety assumed."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*map(_printable, arguments))


@contextmanager
def blamed_on(kind: type[Error], subject: str, caught: type[Exception] = Exception) -> Iterator[None]:
    """Raises what another library raises within it as `kind`, after `subject`. Of ours it takes only `caught`."""
    try:
        yield
    except caught as error:
        if type(error).__name__ in ("MemoryError", "OutOfMemoryError") or (
            isinstance(error, Error | Warning) and caught is Exception
        ):
            raise
        raise kind(f"{subject}: {' '.join(str(error).split()) or type(error).__name__}") from error


# By moiety::ErrorCode, for the extension.
_IN_ORDER = [InvalidArgumentError, BadFileError, UnsupportedError, OutOfMemoryError, DeviceError, CommunicationError]
BY_CODE = dict(enumerate(_IN_ORDER, 1))
