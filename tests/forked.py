"""Ranks forked from a process that has torch loaded: importing it takes longer than most tests.

They get the variables that torchrun would give them. What tests a signal or a process's own start
and end uses helpers.spawn instead.
"""

import gc
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path

PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
PRELOADED += ["torch.distributed.launcher", "filelock", "psutil", "tiktoken", "tqdm"]


class Forked:
    """`python WORDS` in a forked process, with as much of Popen's interface as the tests use."""

    def __init__(self, words, env=None, cwd="."):
        context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
        if os.name != "nt":
            context.set_forkserver_preload(PRELOADED)
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.logs = [Path(self.folder.name, name) for name in ("out", "err")]
        for log in self.logs:
            log.touch()
        given = [str(word) for word in words], os.environ | (env or {}), cwd, self.logs
        self.process = context.Process(target=_become, args=given)
        self.process.start()
        self.pid, self.kill = self.process.pid, self.process.kill

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout):
        self.process.join(timeout)
        self.process.kill()
        self.process.join()
        with self.folder:
            return [log.read_text(encoding="utf-8", errors="replace") for log in self.logs]


def run_ranks(words, ranks, env):
    """Returns the worst exit status, and what all ranks wrote to stdout and to stderr."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    if sys.platform == "darwin":  # gloo looks up the host's name, which a Mac often cannot
        shared["GLOO_SOCKET_IFNAME"] = "lo0"
    workers = []
    for rank in map(str, range(ranks)):
        own = shared | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
        workers.append(Forked(words, env | own))
    outs, errs = zip(*(worker.communicate(420) for worker in workers), strict=True)
    return max(abs(worker.returncode) for worker in workers), "".join(outs), "".join(errs)


def _become(words, variables, cwd, logs):
    gc.freeze()  # or each collection would copy the memory that is shared with the parent
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    for number, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), number)
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
