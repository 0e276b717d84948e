"""Real processes on loopback, which stay up for many tests."""

import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

PATIENCE = 120  # seconds; only a hang takes so long


class Rank:
    """What a test's body knows of its process."""

    def __init__(self, rank, size, device):
        self.rank, self.size, self.device = rank, size, device
        self.group = dist.group.WORLD
        self.on_gpu = device != "cpu"

    @functools.cache  # noqa: B019
    def grid(self, tensor_ranks):
        """The groups in which consecutive ranks share experts."""
        if tensor_ranks in (1, self.size):
            return {"expert_group" if tensor_ranks == 1 else "tensor_group": self.group}
        ranks = torch.arange(self.size).view(-1, tensor_ranks)
        return {
            "tensor_group": dist.new_subgroups_by_enumeration(ranks.tolist())[0],
            "expert_group": dist.new_subgroups_by_enumeration(ranks.T.tolist())[0],
        }

    def tensor(self, values):
        return torch.as_tensor(values).to(self.device, copy=True)


def _serve(pipe, rank, size, backend, device, store):
    # NCCL lets ranks share a GPU if it takes them for different hosts.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=f"rank{rank}")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=PATIENCE), size, rank)
    me = Rank(rank, size, device)
    while job := pipe.recv():
        module, name, arguments = job
        try:
            body = getattr(importlib.import_module(module), name)
            pipe.send((None, getattr(body, "__wrapped__", body)(me, **arguments)))
        except BaseException:
            pipe.send((f"rank {rank}: {traceback.format_exc()}", None))
    del me
    Rank.grid.cache_clear()
    dist.destroy_process_group()
    gc.collect()  # so that the communicators end too


class World:
    def __init__(self, size, backend="gloo", device="cpu"):
        self.size, self._backend, self._device = size, backend, device
        self._pipes, self.processes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch.distributed", "pytest"])
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, self._backend, self._device, f"{self._folder.name}/store")
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, body, **arguments):
        """What `body(rank, **arguments)` returned on each rank; "died" for one that did."""
        if not self.processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((body.__module__, body.__name__, arguments))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, PATIENCE)
            error = "a rank hangs"
            if ready:
                try:
                    error, results[ready[0]] = ready[0].recv()
                except EOFError:
                    error, results[ready[0]] = None, "died"
            if error:
                self.stop()  # the others may be waiting for it
                raise AssertionError(error)
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        """Lets the processes end by themselves, and returns their exit codes."""
        for pipe in self._pipes:
            pipe.send(None)
        for process in self.processes:
            process.join(PATIENCE)
        codes = [process.exitcode for process in self.processes]
        self.stop()
        return codes

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._pipes, self.processes = [], []


def on_every_rank(body):
    """Runs a test's body in each process of its first argument, a `World`, where that argument is the `Rank`."""

    @functools.wraps(body)
    def test(**arguments):
        world = arguments.pop(next(iter(inspect.signature(body).parameters)))
        results = world.run(body, **arguments)
        if "died" in results:
            world.stop()
        assert results == [None] * world.size

    return test
