"""The noise process against diffusers, and the per-question noise against its distribution."""

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from reelqa.train.heads.diffusion.process import Diffusion
from reelqa.train.heads.noise import normal, question_seeds


def reference(kind, schedule, steps=50):
    name = {"cosine": "squaredcos_cap_v2", "linear": "linear"}[schedule]
    scale = 1000 / steps
    options = {"prediction_type": "sample", "clip_sample": False, "timestep_spacing": "trailing"}
    return kind(steps, beta_start=1e-4 * scale, beta_end=0.02 * scale, beta_schedule=name, **options)


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_schedule_and_forward_process(schedule):
    ours, theirs = Diffusion(50, schedule, 0.5), reference(DDPMScheduler, schedule)
    torch.testing.assert_close(ours.alpha_bar, theirs.alphas_cumprod)
    assert ours.alpha_bar[-1] < 1e-4
    x0, noise, t = torch.randn(50, 7), torch.randn(50, 7), torch.arange(50)
    torch.testing.assert_close(ours.add_noise(x0, t, noise), theirs.add_noise(x0, noise, t))


@pytest.mark.parametrize("count", [50, 10, 5, 1])
@pytest.mark.parametrize("schedule", ["cosine", "linear"])
@pytest.mark.parametrize("sampler, kind", [("ddim", DDIMScheduler), ("ddpm", DDPMScheduler)])
def test_a_whole_trajectory(sampler, kind, schedule, count):
    mixing = torch.randn(7, 7, generator=torch.Generator().manual_seed(0))

    def denoise(x, t):
        return x @ mixing * (1 + t / 50)

    draws = torch.Generator().manual_seed(1)
    ours = list(
        Diffusion(50, schedule, 0.5).sample(denoise, lambda _: torch.randn(3, 7, generator=draws), count, sampler)
    )
    theirs = reference(kind, schedule)
    theirs.set_timesteps(count)
    x = torch.randn(3, 7, generator=draws.manual_seed(1))
    for logits, t in zip(ours, theirs.timesteps, strict=True):
        expected = denoise(x.clamp(-0.5, 0.5) + 0.5, t)
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        x = theirs.step(expected.softmax(-1) - 0.5, t, x, generator=draws).prev_sample


def test_noise_is_standard_normal_and_independent():
    seeds = question_seeds([f"question {number}" for number in range(300)], 0)
    noise, again = normal(seeds, 0, 2000), normal(seeds, 1, 2000)
    values = noise.flatten().sort().values
    assert (torch.special.ndtr(values) - torch.linspace(0, 1, len(values))).abs().max() < 0.003  # Kolmogorov-Smirnov
    correlations = torch.corrcoef(torch.cat([noise, again])) - torch.eye(600)
    assert correlations.abs().max() < 0.13  # 5.8 standard errors
    assert torch.equal(normal(seeds[5:6], 0, 100), noise[5:6, :100])
