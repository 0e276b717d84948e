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
    from moiety._sglang import LOG

    torch.manual_seed(0)
    LOG.said.clear()
    caplog.set_level(logging.INFO, LOG.logger.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == LOG.logger.name]


if DEVICE == "cpu":
    on_the_cpu.prepare()
else:
    import sglang_loader
    from precompile import Compiler

    sglang_loader.install(Compiler(), server_code=True)
