"""One optimisation step, for any head: mixed precision, averaged weights, data parallelism and CUDA graphs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn

from .head import Batch, Head

MAX_GRAPHS = 64
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Stepper:
    def __init__(self, head: Head, steps_per_epoch: int) -> None:
        config, device = head.config, head.device
        self.head = head
        self.weights = {name: weight for name, weight in head.named_parameters() if weight.requires_grad}
        norms = {name: module for name, module in head.named_modules() if isinstance(module, nn.BatchNorm1d)}
        statistics = {key: value for name, norm in norms.items() for key, value in norm.named_buffers(name)}
        self.learned: dict[str, Tensor] = {**self.weights, **statistics}  # all that training changes
        self.loss = torch.zeros((), device=device)  # summed on the device, so that no step waits for it
        gpu = device.type == "cuda"
        backbone = set(head.backbone.parameters())
        grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
        for weight in self.weights.values():
            share = config.backbone_rate if weight in backbone else 1.0
            grouped.setdefault((share, config.weight_decay * (weight.ndim > 1)), []).append(weight)
        groups = [  # rates are tensors, which a captured graph reads afresh
            {"params": weights, "share": share, "weight_decay": decay, "lr": torch.zeros((), device=device)}
            for (share, decay), weights in grouped.items()
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True, capturable=gpu)
        self.scaler = torch.amp.GradScaler(device.type, enabled=head.compute_dtype == torch.float16)
        self.blend = 1 / max(config.average_epochs * steps_per_epoch, 1)
        self.average = {name: torch.zeros_like(w) for name, w in self.weights.items()} if self.blend < 1 else {}
        parallel = distributed.is_initialized()
        self.model = nn.parallel.DistributedDataParallel(head, broadcast_buffers=False) if parallel else head
        self.capturing = gpu and config.cuda_graphs and not parallel and not self.scaler.is_enabled()
        self.graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Batch] | None] = {}
        if self.capturing:
            self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, batch: Batch, scale: float, rate: float) -> None:
        """Descend on `scale` times the batch's summed loss."""
        for group in self.optimizer.param_groups:
            group["lr"].fill_(rate * group["share"])
        batch = self.head.upload(batch | {"scale": torch.tensor(scale)})
        if self.capturing:
            self._replay(batch)
        else:
            self._step(batch)

    def _step(self, batch: Batch) -> None:
        weights = list(self.weights.values())
        with self.head.mixed_precision():
            loss = self.model(batch) * batch["scale"]
        self.scaler.scale(loss).backward()
        if limit := self.head.config.max_gradient_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(weights, limit, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.loss += loss
            if self.average:
                torch._foreach_lerp_(list(self.average.values()), list(weights), self.blend)

    def _replay(self, batch: Batch) -> None:
        """A shape's first batch runs as usual, which warms it up. Its second is captured, and the rest replay that."""
        shape = tuple(tensor.shape for tensor in batch.values())
        if shape not in self.graphs:
            if len(self.graphs) < MAX_GRAPHS:
                self.graphs[shape] = None
            with self._side_stream():
                self._step(batch)
            return
        if (captured := self.graphs[shape]) is None:
            captured = self.graphs[shape] = torch.cuda.CUDAGraph(), batch
            with self._side_stream():
                captured[0].capture_begin(self.pool)  # graphs share memory: a step leaves nothing of its own behind
                self._step(batch)
                captured[0].capture_end()
        graph, inputs = captured
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)

    @contextmanager
    def averaged(self, steps: int) -> Iterator[None]:
        """Put the moving average in place of the weights for a while."""
        kept = {name: self.weights[name].detach().clone() for name in self.average}
        for name, average in self.average.items():
            self.weights[name].data.copy_(average / (1 - (1 - self.blend) ** steps))  # it started from zero
        yield
        for name, weight in kept.items():
            self.weights[name].data.copy_(weight)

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
        for name, average in self.average.items():
            average.copy_(state[f"average/{name}"])
        for name, value in self.learned.items():
            value.data.copy_(state[f"weight/{name}"])
        for name, weight in self.weights.items():
            if f"step/{name}" in state:
                self.optimizer.state[weight] = {m: state[f"{m}/{name}"].to(weight.device, copy=True) for m in MOMENTS}
