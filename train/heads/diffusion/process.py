"""The noise process over answer distributions: schedule, forward process and samplers. It knows no network."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn


def betas(schedule: str, steps: int) -> Tensor:
    """[steps] variances (Eq. 1). The linear schedule is scaled from its usual 1,000 steps, so that it ends in noise."""
    if schedule == "linear":
        values = torch.linspace(1e-4, 0.02, steps, dtype=torch.float64) * 1000 / steps
    else:
        kept = torch.cos((torch.linspace(0, 1, steps + 1, dtype=torch.float64) + 0.008) / 1.008 * math.pi / 2) ** 2
        values = 1 - kept[1:] / kept[:-1]
    return values.clamp(max=0.999)


class Diffusion(nn.Module):
    alpha_bar: Tensor

    def __init__(self, steps: int, schedule: str, scale: float) -> None:
        super().__init__()
        self.steps, self.scale = steps, scale
        alpha_bar = torch.cumprod(1 - betas(schedule, steps), 0)
        self.register_buffer("alpha_bar", alpha_bar.float(), persistent=False)
        self._alpha_bar: list[float] = alpha_bar.tolist()  # read without waiting for the GPU

    def to_signal(self, probabilities: Tensor) -> Tensor:
        """Eq. 15: from [0, 1] to [-scale, scale]."""
        return probabilities * (2 * self.scale) - self.scale

    def to_unit(self, x: Tensor) -> Tensor:
        """Eq. 16: back to [0, 1], clamped."""
        return (x / (2 * self.scale) + 0.5).clamp(0, 1)

    def add_noise(self, x0: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """Eq. 3. x0, noise: [B, A]; t: [B]."""
        kept = self.alpha_bar[t, None]
        return kept.sqrt() * x0 + (1 - kept).sqrt() * noise

    def timesteps(self, count: int) -> list[int]:
        """`count` steps, evenly spaced down from the noisiest."""
        return [round(self.steps * (1 - index / count)) - 1 for index in range(count)]

    def step(self, x: Tensor, x0: Tensor, t: int, previous: int, noise: Tensor | None = None) -> Tensor:
        """From x_t and the estimate of x_0 to x_previous: DDIM with eta 0 or, given noise, DDPM (Eq. 4)."""
        now, then = self._alpha_bar[t], self._alpha_bar[previous]
        variance = 0.0 if noise is None else (1 - then) / (1 - now) * (1 - now / then)
        along = math.sqrt(max(1 - then - variance, 0) / (1 - now))  # weight of the noise estimate x - sqrt(now) x0
        x = torch.add(along * x, x0, alpha=math.sqrt(then) - along * math.sqrt(now))
        return x if noise is None else x.add_(noise, alpha=math.sqrt(variance))

    def sample(
        self, denoise: Callable[[Tensor, int], Tensor], noise: Callable[[int], Tensor], count: int, sampler: str
    ) -> Iterator[Tensor]:
        """Yield each step's logits of x_0 [B, A], from pure noise on. `noise(n)` is the nth Gaussian draw."""
        times = self.timesteps(count)
        x = noise(0)
        for number, t in enumerate(times, 1):
            logits = denoise(self.to_unit(x), t).float()
            yield logits
            if number < count:
                fresh = noise(number) if sampler == "ddpm" else None
                x = self.step(x, self.to_signal(logits.softmax(-1)), t, times[number], fresh)
