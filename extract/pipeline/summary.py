"""What an extraction did."""

from dataclasses import dataclass, field
from typing import Self

from reelqa.common.errors import first_few

MISSING_SHOWN = 5


@dataclass
class Summary:
    done: int = 0
    cached: int = 0  # before this run, or copies of another video in it
    failed: dict[str, str] = field(default_factory=dict)  # video id -> cause
    missing: list[str] = field(default_factory=list)  # named by questions, and neither on disk nor cached
    share: str = field(default="", compare=False)  # of one rank among several, such as "share 1 of 4"

    def __add__(self, other: Self) -> Summary:
        return Summary(
            self.done + other.done, self.cached + other.cached, self.failed | other.failed, self.missing + other.missing
        )

    def __str__(self) -> str:
        lines = [f"{self.done:,} done, {self.cached:,} cached, {len(self.failed):,} failed"]
        if self.missing:
            lines[0] += f", {len(self.missing):,} missing"
        if self.share:
            lines[0] += f" ({self.share})"
        lines += [f"failed: {video}: {cause}" for video, cause in sorted(self.failed.items())]
        if self.missing:
            lines.append(f"missing: {first_few(sorted(self.missing), MISSING_SHOWN)}")
        return "\n".join(lines)
