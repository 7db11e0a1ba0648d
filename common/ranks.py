"""This process's place among several, as torchrun or Slurm gives it."""

import os
from typing import NamedTuple

from .files import digest


class Rank(NamedTuple):
    number: int = 0
    world: int = 1
    local: int = 0  # among the ranks of this machine

    def __str__(self) -> str:
        return f"share {self.number + 1} of {self.world}"

    def owns(self, video_id: str) -> bool:
        """Whether a video is in this rank's share. The hash is stable, so ranks agree without talking."""
        return self.world == 1 or int(digest(os.fsencode(video_id)), 16) % self.world == self.number


def current_rank() -> Rank:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return Rank(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    # Only srun sets the step's task count. A batch script sees SLURM_NTASKS too, but is a single process.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env and not _in_interactive_shell():
        return Rank(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env.get("SLURM_LOCALID", 0)))
    return Rank()


def _in_interactive_shell() -> bool:
    """Whether this was typed into the shell of `srun --pty bash`, which has the variables of the step's first task.

    An srun started from that shell passes on the terminal's variables too, but its tasks are its own children, or
    are told where to meet. One that is neither does the other ranks' shares too, which costs only time.
    """
    env = os.environ
    is_the_task = env.get("SLURM_TASK_PID") == str(os.getpid())
    has_terminal = os.isatty(0) or ("SLURM_PTY_PORT" in env and "MASTER_ADDR" not in env)
    return has_terminal and env["SLURM_PROCID"] == "0" and not is_the_task
