"""Replays a training step as a CUDA graph. Launched one by one, a small net's kernels leave a GPU mostly idle."""

from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor, Tensor], None]
# Run as usual first, so that the optimiser's state and the libraries' workspaces exist before the recording.
WARM_UP_STEPS = 2


class Replayed:
    """Stands for a step whose batches all have one shape. It follows the optimiser's learning rate."""

    def __init__(self, step: Step, optimiser: torch.optim.Optimizer) -> None:
        self.step, self.optimiser, self.calls = step, optimiser, 0

    def _record(self, images: Tensor, labels: Tensor) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.images, self.labels = torch.empty_like(images, memory_format=torch.channels_last), labels.clone()
        self.rate = images.new_zeros(())
        (group,) = self.optimiser.param_groups
        usual = group.copy()
        group.update(lr=self.rate, capturable=True)
        with torch.cuda.graph(self.graph):
            self.step(self.images, self.labels)
        group.update(usual)

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        self.calls += 1
        if self.calls <= WARM_UP_STEPS:
            self.step(images, labels)
            return
        if self.calls == WARM_UP_STEPS + 1:
            self._record(images, labels)
        self.images.copy_(images)
        self.labels.copy_(labels)
        self.rate.fill_(self.optimiser.param_groups[0]["lr"])
        self.graph.replay()
