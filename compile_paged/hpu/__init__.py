"""Gaudi above the kernels: buckets of shapes, static recipes, `hpu_backend` and HPU Graphs."""

import torch


def is_wanted(device: torch.device, target: str) -> bool:
    return device.type == "hpu" or target == "hpu"
