"""The vLLM plug-in. Every vLLM process calls `register`, which imports nothing more unless it is switched on."""

from .._serving import switched_on
from .._serving.log import Log

SWITCH = "MOIETY_VLLM"
LOG = Log("vLLM", "vllm.moiety")  # vLLM prints only the loggers below its own


def register() -> None:
    if not switched_on(SWITCH):
        return
    from .versions import VERSIONS, installed_number

    if installed_number() not in VERSIONS:
        LOG.fallback(f"the plug-in knows vLLM {' and '.join(VERSIONS)}, and this is {installed_number()}")
        return
    from .hooks import register_hooks

    register_hooks()
