"""Living beside other ranks: how much of its machine a process may use, and when it may leave."""

import os
import re
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from reelqa.common.ranks import Rank


class Machine(NamedTuple):
    cores: int
    local_rank: int = 0
    local_ranks: int = 1


def this_machine(rank: Rank) -> Machine:
    """The ranks on one machine divide its cores and GPUs among them."""
    from joblib import cpu_count  # heeds affinity and container quotas

    if rank.world == 1:
        return Machine(cpu_count())
    per_node = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1")
    local_ranks = max(map(int, re.sub(r"\(x\d+\)", "", per_node).split(",")))  # Slurm writes "4(x2),3"
    # Where the launcher has bound each rank to its own cores, those are already its share.
    bound = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < (os.cpu_count() or 1)
    divided = bound and "LOCAL_WORLD_SIZE" not in os.environ
    return Machine(max(cpu_count() // (1 if divided else local_ranks), 1), rank.local, local_ranks)


def wait_for_other_ranks(rank: Rank) -> None:
    """torchrun kills every rank once one exits with an error, so one broken video would stop all the other shares."""
    if rank.world == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    from torch import distributed

    store, *_ = next(distributed.rendezvous("env://", timeout=timedelta(days=30)))
    key = f"reelqa/finished/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    everyone = -(-store.add(key, 1) // rank.world) * rank.world  # the count goes on rising if `extract` is called again
    with suppress(distributed.DistError):  # the store's host has seen everyone arrive, and left
        while store.add(key, 0) < everyone:
            time.sleep(0.1)
