"""The SGLang plug-in. Every SGLang process calls `register`, which imports nothing more unless it is switched on."""

from .._serving import switched_on
from .._serving.log import Log

TESTED_VERSIONS = ("1.0.1",)
LOG = Log("SGLang", "moiety.sglang")


def register() -> None:
    if switched_on("MOIETY_SGLANG"):
        from .hooks import register_hooks

        register_hooks()
