"""What the plug-ins for SGLang and vLLM share. Every engine's process imports this file, so it imports little."""

import os

from .._errors import InvalidArgumentError


def switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise InvalidArgumentError(f"{variable}: expected 1 or 0, got {value!r}")
    return value.lower() in ("1", "true")
