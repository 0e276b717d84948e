"""The SGLang plug-in. Every SGLang process calls `register`, which imports nothing more unless it is switched on."""

from .._serving import switched_on
from .._serving.log import Log

TESTED_VERSIONS = ("1.0.1",)
LOG = Log("SGLang", "moiety.sglang")


def register() -> None:
    if not switched_on("MOIETY_SGLANG"):
        return
    import sglang

    if sglang.__version__ not in TESTED_VERSIONS:
        LOG.fallback(f"the plug-in knows SGLang {', '.join(TESTED_VERSIONS)}, and this is {sglang.__version__}")
        return
    from .hooks import register_hooks

    register_hooks()
