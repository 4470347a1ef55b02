"""Copies the configuration that a script gets from, or gives to, other libraries."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, Protocol

from explog.logging_core.active.project import is_library
from explog.logging_core.hooks.taps import Tap
from explog.logging_core.patching import Patches


class Listener(Protocol):
    def add_parsed(self, args: dict[str, Any]) -> None: ...
    def add_config(self, source: str, config: Any) -> None: ...
    def add_file(self, path: str) -> None: ...
    def begin_job(self, config: Any, overrides: list[str] | None) -> None: ...
    def end_job(self, error: BaseException | None) -> None: ...


def install(listener: Listener, patches: Patches) -> None:
    def after(module: str, function: str, observe: Callable[..., None]) -> None:
        tap = Tap(patches, f"the configuration in {module.partition('.')[0]} is not recorded")
        tap.after(module, function, functools.partial(observe, listener))

    after("hydra._internal.callbacks", "Callbacks.on_job_start", _hydra_start)
    after("hydra._internal.callbacks", "Callbacks.on_job_end", _hydra_end)
    after("absl.flags._flagvalues", "FlagValues.__call__", _absl)
    after("yaml", "load", _yaml)
    after("wandb", "init", _wandb_init)
    after("wandb.sdk.wandb_config", "Config.update", _wandb_update)
    for event in ("on_init_end", "on_train_begin"):  # Each trial of a search has its own.
        after("transformers.trainer_callback", f"CallbackHandler.{event}", _trainer)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        # The method of that name reads its caller's frame, so it cannot be wrapped.
        after(f"{package}.core.mixins.hparams_mixin", "save_hyperparameters", _lightning)


def _hydra_start(listener: Listener, _: Any, callbacks: Any, config: Any, **more: Any) -> None:
    hydra = config.hydra
    is_sweep = "num" in hydra.job  # Outside a multirun, `num` is a missing value.
    listener.begin_job(config, list(hydra.overrides.task) if is_sweep else None)


def _hydra_end(
    listener: Listener, _: Any, callbacks: Any, config: Any, job_return: Any, **more: Any
) -> None:
    """Hydra catches a job's exception, prints it and exits, so Python never sees it."""
    listener.end_job(job_return._return_value if job_return.status.name == "FAILED" else None)


def _absl(listener: Listener, _: Any, flags: Any, *rest: Any, **more: Any) -> None:
    """Take the project's flags, and those of libraries that the command line has set."""
    values: dict[str, Any] = {}
    for module, defined in flags.flags_by_module_dict().items():
        is_own = not is_library(getattr(sys.modules.get(module), "__file__", None) or "")
        values |= {flag.name: flag.value for flag in defined if is_own or flag.present}
    if values:
        listener.add_parsed(values)


def _yaml(listener: Listener, _: Any, stream: Any = None, *rest: Any, **more: Any) -> None:
    """Hydra and OmegaConf read their files through this too."""
    if isinstance(path := getattr(stream, "name", None), str | os.PathLike):
        listener.add_file(os.fspath(path))


def _wandb_init(listener: Listener, run: Any, *rest: Any, **more: Any) -> None:
    listener.add_config("wandb", run.config.as_dict())


def _wandb_update(listener: Listener, _: Any, config: Any, *rest: Any, **more: Any) -> None:
    listener.add_config("wandb", config.as_dict())


def _trainer(listener: Listener, _: Any, handler: Any, args: Any, *rest: Any, **more: Any) -> None:
    listener.add_config("training_args", args)


def _lightning(listener: Listener, _: Any, module: Any, *rest: Any, **more: Any) -> None:
    listener.add_config("hparams", module.hparams)
