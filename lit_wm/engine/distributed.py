"""Partitioning work among ranks and gathering the results. With no process group there is one rank."""

from typing import Any

import torch.distributed as dist


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def split_range(count: int, rank: int, world_size: int) -> slice:
    """Return `rank`'s slice among `world_size` consecutive slices of `count` items. Sizes differ by at most one."""
    size, remainder = divmod(count, world_size)
    return slice(rank * size + min(rank, remainder), (rank + 1) * size + min(rank + 1, remainder))


def get_rank_slice(count: int) -> slice:
    return split_range(count, get_rank(), get_world_size())


def gather_items[T](local_items: list[T]) -> list[T]:
    """Return the `local_items` of all ranks, concatenated in rank order, on every rank."""
    if get_world_size() == 1:
        return local_items
    items_by_rank: list[Any] = [None] * get_world_size()
    dist.all_gather_object(items_by_rank, local_items)
    return [item for items in items_by_rank for item in items]


def gather_first_not_none[T](local_item: T | None) -> T | None:
    """Return the `local_item` of the lowest rank where it is not None, on every rank."""
    return next((item for item in gather_items([local_item]) if item is not None), None)
