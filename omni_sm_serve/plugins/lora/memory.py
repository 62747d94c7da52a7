"""Chooses where the original weights and cached adapters are kept, leaving free the memory that requests need."""

import os
import tempfile

import psutil
import torch
from torch import Tensor

from omni_sm_serve.logs import log

HOST = torch.device("cpu")
_ALIGNMENT = 256


def has_room(device: torch.device, size: int) -> bool:
    """Returns whether `size` bytes fit while half of a GPU, or a quarter of the host's memory, stays free.

    The margin is wide, as nothing says how much the largest request needs.
    """
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return bool(free - size >= total / 2)
    if device.type == "cpu":
        host = psutil.virtual_memory()
        return bool(host.available - size >= host.total / 4)
    return False


def cache_bytes() -> int:
    """Returns the size limit for all cached adapters together, on whichever device they are."""
    return int(psutil.virtual_memory().total // 8)


def keep(weights: list[Tensor], device: torch.device) -> list[Tensor]:
    """Returns permanent copies of the weights: on the device if they fit, else on the host, else in a file."""
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in weights]
    slab, where = _allocate(sum(sizes), device)
    log.info("Keeping %.0f MB of untouched weights %s.", sum(sizes) / 1e6, where)
    return [
        part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for part, tensor in zip(slab.split(sizes), weights, strict=True)
    ]


def _allocate(size: int, device: torch.device) -> tuple[Tensor, str]:
    if device.type == "cuda" and has_room(device, size):
        return torch.empty(size, dtype=torch.uint8, device=device), "on the GPU"
    if has_room(HOST, size):
        return _in_host_memory(size, pinned=device.type == "cuda"), "in host memory"
    with tempfile.NamedTemporaryFile(prefix="omni-sm-weights-") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would be a SIGBUS
        except OSError as error:
            raise MemoryError(
                f"There is no room for {size / 1e6:.0f} MB of untouched weights on the GPU, in host memory or in "
                f"{tempfile.gettempdir()} ({error.strerror}). Set TMPDIR, or OMNI_SM_FUSE_LORA=false."
            ) from None
        return torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8), "in a temporary file"


def _in_host_memory(size: int, *, pinned: bool) -> Tensor:
    """Allocates host memory and pins it by hand, as torch's pinned allocator rounds up to a power of two."""
    slab = torch.empty(size, dtype=torch.uint8, device=HOST)
    if pinned:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), size, 0))
    return slab
