"""The key-value store through which the ranks find each other."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist


def private_store() -> dist.Store:
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.TCPStore("127.0.0.1", 0, 1, is_master=True, use_libuv=False)  # Windows


def fresh_store(timeout: timedelta) -> dist.Store:
    """torchrun's store outlives a restart, and still holds the addresses of the dead ranks.

    So the ranks agree on a new prefix: each asks under a new name, and rank 0 answers.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    name = uuid.uuid4().hex
    store.set(f"asks/{rank}", name)
    deadline = time.monotonic() + timeout.total_seconds()
    while rank == 0 and store.add(f"{name}/answered", 0) < size - 1:
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
        if time.monotonic() > deadline:
            raise RuntimeError("a rank did not start in time")
        time.sleep(0.01)
    if rank != 0:
        name = store.get(f"answer/{name}").decode()
        store.add(f"{name}/answered", 1)
    return dist.PrefixStore(name, store)
