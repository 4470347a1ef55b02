"""Asks the script's device meshes whether this rank trains on the same data as another."""

import re
import sys
from typing import Any

from torch import nn

# The dimensions along which ranks get the same samples. Along the first kind they split the tokens.
_SPLITS_SEQUENCE = re.compile(r"cp|sp|context.*|seq.*", re.IGNORECASE)
_SPLITS_MODEL = re.compile(r"[tpm]p|tensor.*|pipe.*|model.*", re.IGNORECASE)


def shared_counts(meshes: list[Any], modules: list[nn.Module]) -> set[str]:
    """Return which of `samples` and `tokens` a lower rank counts for this one too."""
    shared: set[str] = set()
    for mesh in meshes:
        places = zip(mesh.mesh_dim_names or (), mesh.get_coordinate() or (), strict=False)
        for name in (name for name, place in places if place):
            if _SPLITS_MODEL.fullmatch(name):
                shared |= {"samples", "tokens"}
            elif _SPLITS_SEQUENCE.fullmatch(name):
                shared.add("samples")
    # A mesh without names serves tensor parallelism, unless FSDP has sharded the parameters.
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    if meshes and not any(isinstance(x, fsdp) for module in modules for x in module.modules()):
        for parameter in (p for module in modules for p in nn.Module.parameters(module)):
            mesh = getattr(parameter, "device_mesh", None)
            if mesh is not None and mesh.ndim == 1 and not mesh.mesh_dim_names:
                is_split = any(placement.is_shard() for placement in parameter.placements)  # type: ignore[attr-defined]
                if is_split and any(mesh.get_coordinate() or ()):
                    return {"samples", "tokens"}
    return shared
