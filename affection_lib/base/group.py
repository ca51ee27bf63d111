"""The workers that share one piece of work, and what passes between them.

In a process on its own, every function here does the obvious nothing. Numbers and bytes travel
between hosts over gloo, so asking for them never waits for a GPU.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

PATIENCE = timedelta(hours=12)  # workers may have to wait while another run fills a cache

rank, size = 0, 1


def join(device: torch.device) -> None:
    """Meet the other workers that torchrun started."""
    global rank, size
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=PATIENCE)
    rank, size = dist.get_rank(), dist.get_world_size()


def each(number: float) -> list[float]:
    """Every worker's number, in order of rank."""
    if size == 1:
        return [number]
    numbers = torch.zeros(size, dtype=torch.float64)
    numbers[rank] = number
    dist.all_reduce(numbers)
    return numbers.tolist()


def wait() -> None:
    each(0)


def collect(data: bytes) -> list[bytes]:
    """Every worker's bytes for the first worker, and nothing for the others."""
    if size == 1:
        return [data]
    lengths = [int(length) for length in each(len(data))]
    mine = torch.frombuffer(bytearray(data.ljust(max(lengths) + 1)), dtype=torch.uint8)
    parts = [torch.empty_like(mine) for _ in lengths] if rank == 0 else None
    dist.gather(mine, parts)
    return [part.numpy()[: lengths[source]].tobytes() for source, part in enumerate(parts or [])]


def whole_batch(rows: Tensor) -> tuple[Tensor, slice]:
    """The rows of all the workers, and where this worker's lie. Gradients go back to each."""
    counts = [int(count) for count in each(len(rows))]
    before, after = sum(counts[:rank]), sum(counts[rank + 1 :])
    above, below = (rows.new_zeros(count, *rows.shape[1:]) for count in (before, after))
    return _Sum.apply(torch.cat([above, rows, below])), slice(before, before + len(rows))


@contextmanager
def sharing_batch_norm(model: nn.Module) -> Iterator[None]:
    """Let each batch norm that learns see all the workers' rows. SyncBatchNorm needs GPUs."""
    own: list[slice] = []

    def gather(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        rows, place = whole_batch(inputs[0])
        own.append(place)
        return rows

    with ExitStack() as hooks:
        for part in model.modules():
            if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d) and part.training:
                hooks.enter_context(part.register_forward_pre_hook(gather))
                hooks.enter_context(part.register_forward_hook(lambda *io: io[2][own.pop()]))
        yield


class _Sum(torch.autograd.Function):
    """A sum over the workers is its own transpose."""

    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)
