"""The group of processes that torchrun started."""

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank among `world_size` processes. The default is a single process."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def initialize(cls, device: torch.device) -> DistributedContext:
        """Join the process group, if torchrun started one."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        if not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            # If the interpreter's shutdown destroys the group, its threads can abort the process.
            atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main_process(self) -> bool:
        """Only the main process writes files."""
        return self.rank == 0

    def shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this process's part of `items`."""
        return items[self.rank :: self.world_size]

    def all_gather[Item](self, item: Item) -> list[Item]:
        """Return every process's `item` in rank order. Blocks until all have called it."""
        items: list[Any] = [item] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(items, item)
        return items

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum `tensor` over all processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
