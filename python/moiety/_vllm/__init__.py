"""The vLLM plug-in. Every vLLM process calls `register`, which imports nothing more unless it is switched on."""

from .._serving import switched_on
from .._serving.log import Log

TESTED_VERSIONS = ("0.36.0",)
LOG = Log("vLLM", "vllm.moiety")  # vLLM prints only the loggers below its own


def register() -> None:
    if not switched_on("MOIETY_VLLM"):
        return
    import vllm

    if vllm.__version__ not in TESTED_VERSIONS:
        LOG.fallback(f"the plug-in knows vLLM {', '.join(TESTED_VERSIONS)}, and this is {vllm.__version__}")
        return
    from .hooks import register_hooks

    register_hooks()
