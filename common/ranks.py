"""This process's place among several, as torchrun or Slurm gives it."""

import os
from typing import NamedTuple

from .files import digest


class Rank(NamedTuple):
    number: int = 0
    world: int = 1
    local: int = 0  # among the ranks of this machine

    def owns(self, video_id: str) -> bool:
        """Whether a video is in this rank's share. The hash is stable, so ranks agree without talking."""
        return self.world == 1 or int(digest(os.fsencode(video_id)), 16) % self.world == self.number


def current_rank() -> Rank:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return Rank(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    # Only srun sets the step's task count. A batch script sees SLURM_NTASKS too, but is a single process.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env:
        return Rank(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env.get("SLURM_LOCALID", 0)))
    return Rank()
