"""Copies to and from a GPU, through pinned memory. A copy from pageable memory would wait for all queued work.

Bulk data goes on a copy stream, beside the model's stream. On other devices, every copy is synchronous.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Mark = torch.cuda.Event | None


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor, such as indices, to the device on the current stream."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def mark(device: torch.device) -> Mark:
    """Record an event after the work that is queued on the current stream. Returns None on a CPU."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def wait_for(device: torch.device, work: Mark) -> None:
    """Make the current stream wait for an event, without blocking the host."""
    if work:
        torch.cuda.current_stream(device).wait_event(work)


@contextlib.contextmanager
def copying(device: torch.device, after: Mark = None) -> Iterator[None]:
    """Run the block on the copy stream, once the event `after` has passed."""
    with torch.cuda.stream(_copy_stream(device)) if device.type == "cuda" else contextlib.nullcontext():
        wait_for(device, after)
        yield


def copies_so_far(device: torch.device) -> Mark:
    """Record an event after the work that is queued on the copy stream."""
    with copying(device):
        return mark(device)


def finish(work: Mark) -> None:
    """Block the host until the event has passed."""
    if work:
        work.synchronize()


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    if device.type != "cuda":
        return torch.from_numpy(array).to(device)
    with copying(device):
        tensor = send(torch.from_numpy(array), device)
    tensor.record_stream(torch.cuda.current_stream(device))
    wait_for(device, copies_so_far(device))
    return tensor


def begin_download(source: Tensor, pinned: Tensor) -> None:
    with copying(source.device, after=mark(source.device)):
        pinned.copy_(source, non_blocking=True)
    if source.is_cuda:
        source.record_stream(_copy_stream(source.device))


def download(tensor: Tensor) -> NDArray[Any]:
    if not tensor.is_cuda:
        return tensor.cpu().numpy()
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    begin_download(tensor.contiguous(), pinned)
    finish(copies_so_far(tensor.device))
    return pinned.numpy()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
