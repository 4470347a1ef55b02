from types import SimpleNamespace

import pytest

from explog.logging_core.sampling.stacks import unwrapped


def module(**children):
    return SimpleNamespace(_modules=children)


MODEL = module(module=module(), head=module())  # Its own part has DDP's name.


@pytest.mark.parametrize(
    "outer",
    [
        MODEL,
        module(_orig_mod=module(module=MODEL)),
        module(_fsdp_wrapped_module=module(_checkpoint_wrapped_module=MODEL)),
        module(_forward_module=module(module=MODEL), _original_module=MODEL),
    ],
    ids=["plain", "compiled DDP", "checkpointed FSDP", "Fabric"],
)
def test_wrappers_are_taken_off_and_nothing_else(outer):
    assert unwrapped(outer) is MODEL
