"""How much of its machine this process may use."""

import os
import re
from typing import NamedTuple

from ..common.ranks import Rank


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
