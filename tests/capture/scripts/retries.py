"""Trainings that meet an error which the script catches. Each attempt has its own batch size."""

import contextlib
import copy
import gc
import logging
import weakref

import torch
from accelerate.utils import find_executable_batch_size

from support.cases import run_cases

FULL = "CUDA out of memory. Tried to allocate 2.00 GiB"


class TrialPruned(Exception):
    pass


def fail(*_):
    raise torch.OutOfMemoryError(FULL)


def attempt(size, at=None, where="loop", error=None, skips=False, make=None):
    """Train for six steps, unless something goes wrong in the step `at`."""
    model = make() if make else torch.nn.Linear(3, 1)
    attempt.model = weakref.ref(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(6 * size, 3), size), 1):
        with contextlib.suppress(*[RuntimeError] * skips), contextlib.ExitStack() as hooks:
            optimizer.zero_grad()
            if step == at and where == "loop":
                raise error or RuntimeError(FULL)
            if step == at and where == "forward":
                hooks.enter_context(model.register_forward_hook(fail))
            if step == at and where == "backward":
                hooks.enter_context(model.weight.register_hook(fail))
            if step == at and where == "update":
                hooks.enter_context(optimizer.register_step_pre_hook(fail))
            loss = model(x).square().mean()
            if step == at and where == "break":
                break
            loss.backward()
            optimizer.step()


def retry_in_silence(at, where):
    with contextlib.suppress(torch.OutOfMemoryError):
        attempt(10, at, where)
    gc.collect()
    assert attempt.model() is None  # Or the retry would find no memory either.
    attempt(9)


def case_accelerate():
    find_executable_batch_size(lambda size: attempt(size, at=4 if size == 10 else None), 10)()


def case_forward():
    retry_in_silence(4, "forward")


def case_backward():
    retry_in_silence(4, "backward")


def case_update():
    retry_in_silence(4, "update")


def case_first_update():
    retry_in_silence(1, "update")


def retry_with(make):
    for size, at in ((10, 4), (9, None)):
        with contextlib.suppress(torch.OutOfMemoryError):
            attempt(size, at, "forward", make=make)


def case_copy():
    first = torch.nn.Linear(3, 1)
    retry_with(lambda: copy.deepcopy(first))


def case_same_model():
    model = torch.nn.Linear(3, 1)
    retry_with(lambda: model)


def case_break():
    attempt(10, 4, "break")
    attempt(9)


def case_in_the_handler():
    try:
        attempt(10, 4)
    except RuntimeError:
        attempt(9)
        print("done")


def case_printed():
    for size, at in ((10, 4), (9, 5)):
        try:
            attempt(size, at, error=ValueError("NaN in the input"))
        except ValueError as error:
            print("The trial failed:", error)


def case_logged_later():
    try:
        attempt(10, 4, error=ValueError("NaN in the input"))
    except ValueError as error:
        kept = error
    logging.getLogger("study").warning("The trial failed.", exc_info=kept)


def case_pruned():
    for size, at in ((10, 4), (9, None)):
        try:
            attempt(size, at, error=TrialPruned())
        except TrialPruned:
            print("pruned")


def case_skips_a_batch():
    attempt(10, 3, "forward", skips=True)
    attempt(9, 6, "forward", skips=True)


def case_side_task():
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(6):
        model(torch.randn(10, 3)).mean().backward()
        optimizer.step()
        try:
            open("no/such/folder/plot.png").close()
        except OSError:
            print("no plot")


if __name__ == "__main__":
    run_cases(globals())
