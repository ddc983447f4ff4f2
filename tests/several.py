"""Run several commands in one process, or in each of its ranks: starting is what is slow.

python several.py '[["SCRIPT", "FLAG", ...], ...]'
"""

import json
import os
import runpy
import sys

import torch.distributed as dist


def skip_closing_extras(set_attribute=setattr):
    """The chart and MFU's timed matmul take longer than a test's whole training."""
    from common.run import summary

    set_attribute(summary, "plot_runs", lambda *args: None)
    set_attribute(summary, "matmul_rate", lambda *args: None)


def run_all(commands):
    skip_closing_extras()
    # As torchrun's does, one store outlives the commands. Or a rank could join one that is closing.
    _store = "LOCAL_RANK" in os.environ and next(dist.rendezvous("env://"))
    for sys.argv in json.loads(commands):
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    run_all(sys.argv[1])
