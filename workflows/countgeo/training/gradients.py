"""Computing a step's gradient on several threads, each with a part of the batch.

A compact network's operations are too small for torch to share between cores. Threads that each
take a part of the batch keep them all busy.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy

import torch
from torch import Tensor

from countgeo.training.recipe import Training
from countgeo.training.sampler import BatchSource
from countgeo_models.inference.devices import computes_bf16
from countgeo_models.network.network import Network
from countgeo_models.training.augment import Batch
from countgeo_models.training.objective import batch_loss

_PX_PER_PART = 8 * 128**2
_MIN_PATCHES_PER_PART = 4


class ThreadedGradients:
    """Computes a batch's gradients in parts, on threads. Any number of cores gives one result."""

    def __init__(self, network: Network, training: Training, sampler: BatchSource) -> None:
        self._sampler = sampler
        self._next: list[Future[Batch]] = []
        self._windows_px = training.gsp_windows_px
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        on_cpu = network.mean.device.type == "cpu"
        self._bf16 = computes_bf16(network.mean.device)
        per_part = max(_PX_PER_PART // training.patch_px**2, _MIN_PATCHES_PER_PART)
        self._count = max(training.batch // per_part, 1) if on_cpu else 1
        # The copies share the weights. Batch norm's running means are those of the first part.
        self._networks = [network] + [
            deepcopy(network, {id(weight): weight for weight in network.parameters()})
            for _ in range(self._count - 1)
        ]
        self._cores = torch.get_num_threads()
        self._at_once = min(self._count, self._cores)
        self._threads = ThreadPoolExecutor(self._at_once, thread_name_prefix="countgeo-gradient")
        torch.set_num_threads(self._cores // self._at_once)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        torch.set_num_threads(self._cores)

    def freeze_norms(self) -> None:
        """From now on, normalise as inference will: by the running means, not by each batch's.

        Otherwise training never sees the huge activations that rare imagery, such as sky, causes.
        """
        for network in self._networks:
            network.eval().load_state_dict(self._networks[0].state_dict())

    def set_gradients(self) -> tuple[Tensor, float]:
        """Set each weight's gradient. Returns the loss, and the seconds spent waiting for patches.

        The next step's patches are then made while the optimiser, which needs one core, works.
        """
        started = time.monotonic()
        batches = [batch.result() for batch in self._next or self._order()]
        waiting_s = time.monotonic() - started
        each = self._threads.map if self._at_once > 1 else map
        losses, gradients = zip(*each(self._work, self._networks, batches), strict=True)
        started = time.monotonic()
        self._next = self._order()
        waiting_s += time.monotonic() - started
        for weight, *found in zip(self._weights, *gradients, strict=True):
            weight.grad = None
            if given := [gradient for gradient in found if gradient is not None]:
                # Fused AdamW needs a gradient that is laid out in memory as its weight is.
                weight.grad = torch.empty_like(weight).copy_(
                    torch.stack(given).sum(0) / self._count
                )
        return torch.stack(losses).mean(), waiting_s

    def _order(self) -> list[Future[Batch]]:
        return [self._threads.submit(make) for make in self._sampler.draw(self._count)]

    def _work(self, network: Network, batch: Batch) -> tuple[Tensor, Sequence[Tensor | None]]:
        loss = batch_loss(network, batch, self._windows_px, self._bf16)
        return loss.detach(), torch.autograd.grad(loss, self._weights, allow_unused=True)
