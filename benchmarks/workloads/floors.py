"""The least that a logger must do in a step, to set beside what explog does."""

import os
from contextlib import nullcontext
from time import perf_counter

import orjson
import torch

_NOTHING = nullcontext()


def one_write():
    """Write a ready row, as any logger must if a step's row is to survive a kill."""
    descriptor, row = _open_rows(), b"0.123456789," * 15 + b"\n"

    def tracer(model):
        os.write(descriptor, row)
        return _NOTHING

    return tracer


def bare_wrappers():
    """Time four phases, read samples, loss and lr, and write them, assuming that all goes well."""
    descriptor, row = _open_rows(), [0.0] * 13

    def wrap(owner, name, place, read):
        original = getattr(owner, name)

        def wrapper(*args, **kwargs):
            began = perf_counter()
            result = original(*args, **kwargs)
            row[place], row[place + 1] = perf_counter() - began, read(args, result)
            return result

        setattr(owner, name, wrapper)

    batches = torch.utils.data.dataloader._BaseDataLoaderIter
    wrap(batches, "__next__", 0, lambda _, batch: batch[0].shape[0])
    wrap(torch.nn.Sequential, "forward", 2, lambda *_: 0)
    wrap(torch.autograd, "_engine_run_backward", 4, lambda args, _: args[0][0].item())
    wrap(torch.optim.SGD, "step", 6, lambda args, _: args[0].param_groups[0]["lr"])

    def tracer(model):
        os.write(descriptor, orjson.dumps(row)[1:-1] + b"\n")
        return _NOTHING

    return tracer


def _open_rows():
    return os.open("rows", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
