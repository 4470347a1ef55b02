"""Finds the script's own model inside the modules that wrap it. It does not import torch."""

from typing import Any

# The names under which torch.compile, Fabric, FSDP and activation checkpointing keep the model.
_WRAPPED = ("_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def children_of(module: Any) -> dict[str, Any]:
    """Return a module's submodules by name, without calling any of the script's code."""
    children = list(vars(module).get("_modules", {}).items())  # Another thread may add to them.
    return {name: child for name, child in children if child is not None}


def unwrapped(module: Any) -> Any:
    """Return the innermost module that this one wraps, or the module itself."""
    children = children_of(module)
    # DDP and DeepSpeed call it `module`, but so may a model call one of its several parts.
    names = ("module", *_WRAPPED) if len(children) == 1 else _WRAPPED
    return next((unwrapped(children[name]) for name in names if name in children), module)
