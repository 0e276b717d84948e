"""SGLang changes torch and transformers when it is imported, so these tests have a process of their own."""

import logging

import on_the_cpu
import pytest
import torch

import moiety

DEVICE = "cpu" if moiety.best_device() == "cpu" else "cuda"


@pytest.fixture(scope="session", autouse=True)
def scheduler_process():
    import sglang_model

    torch.set_grad_enabled(False)
    sglang_model.start(DEVICE)


@pytest.fixture(autouse=True)
def log(caplog):
    """The plug-in's messages in this test."""
    from moiety._sglang import log

    torch.manual_seed(0)
    log.log_fallback.cache_clear()
    log.log_takeover.cache_clear()
    caplog.set_level(logging.INFO, log.LOGGER.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == log.LOGGER.name]


if DEVICE == "cpu":
    on_the_cpu.prepare()
else:
    import sglang_loader
    from precompile import Compiler

    sglang_loader.install(Compiler(), server_code=True)
