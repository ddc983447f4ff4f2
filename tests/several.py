"""Run several commands in one process, or in each rank of one torchrun: starting is what is slow.

python several.py '[["SCRIPT", "FLAG", ...], ...]'
"""

import json
import runpy
import sys


def run_all(commands):
    for sys.argv in json.loads(commands):
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    run_all(sys.argv[1])
