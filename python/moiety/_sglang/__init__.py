"""The SGLang plug-in. Every SGLang process calls `register`, which imports nothing more unless it is switched on."""

import os

from .._errors import InvalidArgumentError

TESTED_VERSIONS = ("1.0.1",)


def switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise InvalidArgumentError(f"{variable}: expected 1 or 0, got {value!r}")
    return value.lower() in ("1", "true")


def register() -> None:
    if switched_on("MOIETY_SGLANG"):
        from .hooks import register_hooks

        register_hooks()
