"""One optimisation step, for any head: mixed precision, averaged weights, data parallelism and CUDA graphs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from reelqa.train.heads.base import Batch, Head
from reelqa.train.heads.layers import BatchNorm

from .graphs import Graphs
from .weights import frozen_weights, set_weights, stored_buffers

MOMENTS = ("step", "exp_avg", "exp_avg_sq")
RUNNING_STATISTICS = (".running_mean", ".running_var")


class Stepper:
    def __init__(self, head: Head, steps_per_epoch: int) -> None:
        config, device = head.config, head.device
        self.head = head
        self.weights = {name: weight for name, weight in head.named_parameters() if weight.requires_grad}
        self.norms = {name: module for name, module in head.named_modules() if isinstance(module, BatchNorm)}
        self.buffers = stored_buffers(head)
        self.learned: dict[str, Tensor] = {**self.weights, **self.buffers}  # all that training can change
        self.loss = torch.zeros((), device=device)  # summed on the device, so that no step waits for it
        gpu = device.type == "cuda"
        backbone = set(head.backbone.parameters())
        grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
        for weight in self.weights.values():
            share = config.language_rate if weight in backbone else 1.0
            grouped.setdefault((share, config.weight_decay * (weight.ndim > 1)), []).append(weight)
        groups = [  # rates are tensors, which a captured graph reads afresh
            {"params": weights, "share": share, "weight_decay": decay, "lr": torch.zeros((), device=device)}
            for (share, decay), weights in grouped.items()
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True, capturable=gpu)
        self.scaler = torch.amp.GradScaler(device.type, enabled=head.compute_dtype == torch.float16)
        self.blend = 1 / max(config.average_epochs * steps_per_epoch, 1)
        # The norms' statistics are averaged too: the latest ones describe the latest weights, not their average.
        averaged = [*self.weights, *(name for name in self.buffers if name.endswith(RUNNING_STATISTICS))]
        self.average = {name: torch.zeros_like(self.learned[name]) for name in averaged if self.blend < 1}
        parallel = distributed.is_initialized()
        self.model: nn.Module = head
        if parallel:
            self.model = DistributedDataParallel(
                head, broadcast_buffers=False, find_unused_parameters=head.has_idle_weights
            )
        capturing = gpu and config.cuda_graphs and head.can_capture and not parallel and not self.scaler.is_enabled()
        self.graphs = Graphs(self._step, self.optimizer.zero_grad) if capturing else None

    def __call__(self, passes: Sequence[Batch], scale: float, rate: float, step_items: int) -> None:
        """Descend on `scale` times the passes' summed loss. The step has `step_items` items over all ranks."""
        for group in self.optimizer.param_groups:
            group["lr"].fill_(rate * group["share"])
        for norm in self.norms.values():
            norm.step_items = step_items
        batches = [self.head.upload(batch | {"scale": torch.tensor(scale)}) for batch in passes]
        if not self.graphs:
            self._step(*batches)
        elif len(batches) == 1:
            self.graphs(batches[0])
        else:
            self.graphs.run_plainly(lambda: self._step(*batches))

    def _backward(self, batch: Batch) -> Tensor:
        with self.head.mixed_precision():
            loss = self.model(batch) * batch["scale"]
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _step(self, *passes: Batch) -> None:
        losses = []
        for batch in passes[:-1]:
            with self.model.no_sync() if isinstance(self.model, DistributedDataParallel) else nullcontext():
                losses.append(self._backward(batch))
        losses.append(self._backward(passes[-1]))
        if limit := self.head.config.max_gradient_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(list(self.weights.values()), limit, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        with torch.no_grad():
            for loss in losses:
                self.loss += loss
            if self.average:
                latest = [self.learned[name] for name in self.average]
                torch._foreach_lerp_(list(self.average.values()), latest, self.blend)

    @contextmanager
    def averaged(self, steps: int) -> Iterator[None]:
        """Put the moving average in place of the weights for a while."""
        kept = {name: self.learned[name].detach().clone() for name in self.average}
        for name, average in self.average.items():
            self.learned[name].data.copy_(average / (1 - (1 - self.blend) ** steps))  # it started from zero
        try:
            yield
        finally:
            for name, value in kept.items():
                self.learned[name].data.copy_(value)

    def is_finite(self) -> bool:
        return bool(
            torch.stack([self.loss, *(weight.detach().sum() for weight in self.weights.values())]).isfinite().all()
        )

    def state(self) -> dict[str, Tensor]:
        state = {"loss": self.loss} | {f"average/{name}": average for name, average in self.average.items()}
        if self.scaler.is_enabled():
            state |= {f"scaler/{name}": torch.tensor(value) for name, value in self.scaler.state_dict().items()}
        state |= {f"weight/{name}": value.detach() for name, value in self.learned.items()}
        for name, weight in self.weights.items():
            state |= {f"{moment}/{name}": value for moment, value in self.optimizer.state[weight].items()}
        return state

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.loss.copy_(state["loss"])
        if self.scaler.is_enabled() and "scaler/scale" in state:
            self.scaler.load_state_dict({name: state[f"scaler/{name}"].item() for name in self.scaler.state_dict()})
        stored = {name.removeprefix("weight/"): value for name, value in state.items() if name.startswith("weight/")}
        # Before format 3, a checkpoint left out the buffers that follow from the data.
        fixed = frozen_weights(self.head) | self.buffers
        set_weights(self.head, fixed | stored, "the checkpoint does not fit the head as it is now")
        for name, average in self.average.items():
            average.copy_(state[f"average/{name}"])
        for name, weight in self.weights.items():
            if f"step/{name}" in state:
                self.optimizer.state[weight] = {m: state[f"{m}/{name}"].to(weight.device, copy=True) for m in MOMENTS}
