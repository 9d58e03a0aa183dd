"""Device selection, memory limits, number formats and seeding."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from probekit.errors import ProbekitError
from probekit.progress import format_bytes

MEMORY_VARIABLE = "PROBEKIT_MEMORY_GB"
PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def select_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve a device's name. `cuda` is this process's GPU, and `auto` is that or the CPU."""
    name = str(name)
    if name == "cuda" or (name == "auto" and torch.cuda.is_available()):
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available = ["auto", "cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise ProbekitError(f"There is no device {name}. Set `device` to {', '.join(available)}.")
    return torch.device("cpu" if name == "auto" else name)


def list_reduced_formats(device: torch.device) -> tuple[str, ...]:
    """Return the formats that `device` multiplies faster than float32, the preferred one first."""
    if device.type == "cuda":
        is_ampere = torch.cuda.get_device_capability(device)[0] >= 8
        return ("float16", "bfloat16", "tf32") if is_ampere else ("float16",)
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return ("bfloat16",) if has_bfloat16 else ()


def get_dtype(compute: str) -> torch.dtype:
    """Return the dtype of the products' operands in a number format."""
    return torch.float32 if compute == "tf32" else getattr(torch, compute)


@contextmanager
def use_format(compute: str, device: torch.device) -> Iterator[None]:
    """Run matrix products in the number format `compute`. Other operations stay in float32."""
    dtype = get_dtype(compute)
    is_half = dtype != torch.float32
    # CUDA graphs cannot be captured while autocast caches the casts of weights.
    with torch.autocast(device.type, dtype if is_half else None, is_half, cache_enabled=False):
        if compute != "tf32":
            yield
            return
        previous = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(previous)


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's control groups and of their ancestors."""
    for line in PROCESS_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1 or 2
            path = CGROUP_ROOT / controllers / ancestor / file_name
            if path.is_file() and (limit := path.read_text().strip()).isdecimal():
                yield int(limit)


def get_memory_limit(device: torch.device) -> int:
    """Return the bytes that this process can use on `device`."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    if psutil.LINUX:
        limits += [psutil.Process().rlimit(psutil.RLIMIT_AS)[0], *_read_cgroup_limits()]
    return min(limit for limit in limits if limit > 0)


def get_memory_budget(device: torch.device) -> float:
    """Return the bytes that forward passes may use at once."""
    if (gigabytes := os.environ.get(MEMORY_VARIABLE)) is None:
        return get_memory_limit(device) / 4 if device.type == "cuda" else 4e9
    try:
        return float(gigabytes) * 1e9
    except ValueError as error:
        raise ProbekitError(f"Set {MEMORY_VARIABLE} to a number of gigabytes, like 8.") from error


def require_memory(byte_count: float, device: torch.device, subject: str, hint: str) -> None:
    """Raise `ProbekitError` for a job that cannot fit, before the system kills it."""
    if byte_count > (limit := get_memory_limit(device)):
        raise ProbekitError(
            f"{subject} would take about {format_bytes(byte_count)} of memory, and {device} has "
            f"{format_bytes(limit)}. {hint}"
        )


def configure_malloc() -> None:
    """Make glibc reuse large blocks. By default each large tensor causes new page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 256 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


@contextmanager
def fork_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` for a block, and restore them afterwards."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield
