"""Copies the scalars that a script gives to TensorBoard, W&B, Lightning and the HF Trainer."""

import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from explog.logging_core.hooks.columns import Columns, Report
from explog.logging_core.hooks.taps import Depth, Function, Tap
from explog.logging_core.names import SPLIT, own_split
from explog.logging_core.patching import Patches

# Room for a value per layer of a large model, and half of what a log can hold.
MAX_COLUMNS = 2000
_MAX_NESTING = 16

_ignoring = Depth()

Logged = tuple[Mapping[Any, Any], object]
"""The values that a call has logged, and the step that it gave them."""
Extract = Callable[..., Logged]
"""Takes the result of a call and then its arguments."""


def install(patches: Patches, report: Report) -> None:
    """Call `report` with `logged/...` values: numbers, or copies of tensors on an accelerator."""
    columns = Columns("logged", MAX_COLUMNS, report)
    writers = _SummaryWriters()
    for package in ("torch.utils.tensorboard", "tensorboardX"):
        tap = _LoggerTap("SummaryWriter", columns, patches)
        tap.copy(f"{package}.writer", "SummaryWriter.__init__", writers.opened)
        tap.copy(f"{package}.writer", "SummaryWriter.add_scalar", writers.add_scalar)
        tap.copy(f"{package}.writer", "SummaryWriter.add_scalars", writers.add_scalars)

    tap = _LoggerTap("wandb.log", columns, patches)
    tap.copy("wandb.sdk.wandb_run", "Run.log", _wandb_log)
    tap.copy("wandb.sdk.lib.noop_run", "NoopRun.log", _wandb_log)  # WANDB_MODE=disabled

    tap = _LoggerTap("the Trainer's log", columns, patches)
    tap.copy("transformers.trainer", "Trainer.log", _trainer_log)
    for callback in ("TensorBoardCallback", "WandbCallback"):
        tap.ignore("transformers.integrations.integration_utils", f"{callback}.on_log")

    # Below `self.log` the values are reduced and named, and torch.compile is already turned off.
    for package in ("lightning.pytorch", "pytorch_lightning"):
        tap = _LoggerTap("Lightning's self.log", columns, patches)
        folder = f"{package}.trainer.connectors.logger_connector"
        tap.copy(f"{folder}.result", "_ResultCollection.update_metrics", _lightning_step)
        tap.copy(f"{folder}.result", "_ResultMetric.compute", _lightning_epoch)
        tap.ignore(f"{folder}.logger_connector", "_LoggerConnector.log_metrics")
        tap.ignore(f"{package}.trainer.trainer", "Trainer._run_sanity_check")
        tap.ignore(f"{package}.loggers.tensorboard", "TensorBoardLogger.log_hyperparams")


class _LoggerTap(Tap):
    """The patches to one logger, which a fault turns off together."""

    def __init__(self, library: str, columns: Columns, patches: Patches) -> None:
        super().__init__(patches, f"values given to {library} are no longer captured")
        self._columns = columns

    def copy(self, module: str, method: str, extract: Extract) -> None:
        """Report what each successful call of a method has logged."""

        def observe(*args: Any, **kwargs: Any) -> None:
            if not (_ignoring.depth or self.guard.failed):
                values, step = extract(*args, **kwargs)
                self._columns.report(dict(_scalars(values)), number=_step_number(step))

        self.after(module, method, observe)

    def ignore(self, module: str, method: str) -> None:
        """Report nothing from within a method that repeats values, or logs a sanity check's."""

        def wrap(original: Function) -> Function:
            def ignoring(*args: Any, **kwargs: Any) -> Any:
                depth = _ignoring.depth
                _ignoring.depth += not self.guard.failed
                try:
                    return original(*args, **kwargs)
                finally:
                    _ignoring.depth = depth

            return ignoring

        self.wrap(module, method, wrap)


def _scalars(values: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Flatten `values`, and leave out text, images, tables and the like."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            if len(path) < _MAX_NESTING:
                yield from _scalars(value, (*path, str(name)))
        elif (scalar := _scalar(value)) is not None:
            yield "/".join((*path, str(name))), scalar


def _scalar(value: Any) -> Any:
    # These are imported late, so that a process which logs nothing starts quickly.
    import numbers

    from explog.logging_core.log.values import plain_number

    if hasattr(type(value), "is_cpu") and not value.is_cpu:
        # Reading it would wait for the device, and the script may yet change it in place.
        return value.detach().clone() if value.numel() == 1 and not value.is_meta else None
    is_number = isinstance(value, numbers.Number) or hasattr(type(value), "item")
    return plain_number(value) if is_number else None


def _step_number(step: Any) -> int | None:
    """Return the script's step number, unless reading it could wait for a device."""
    return int(step) if hasattr(step, "__index__") and not hasattr(step, "is_cpu") else None


class _SummaryWriters:
    """Keeps apart what writers of different folders log under one tag."""

    def __init__(self) -> None:
        self._folders: set[str] = set()
        self._names: dict[tuple[str, str], str] = {}
        self._first_users: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def opened(self, _: Any, writer: Any, /, *rest: Any, **more: Any) -> Logged:
        self._folders.add(_folder(writer))
        return {}, None

    def add_scalar(
        self,
        _: Any,
        writer: Any,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        *rest: Any,
        **more: Any,
    ) -> Logged:
        return {self._name(writer, tag): scalar_value}, global_step

    def add_scalars(
        self,
        _: Any,
        writer: Any,
        main_tag: str,
        tag_scalar_dict: Any,
        global_step: Any = None,
        *rest: Any,
        **more: Any,
    ) -> Logged:
        return {self._name(writer, main_tag): tag_scalar_dict}, global_step

    def _name(self, writer: Any, tag: str) -> str:
        key = _folder(writer), tag
        if key not in self._names and len(self._names) < 4 * MAX_COLUMNS:
            self._names[key] = self._prefix(writer, str(tag)) + str(tag)
        return self._names.get(key, tag)

    def _prefix(self, writer: Any, tag: str) -> str:
        folder, first = _folder(writer), self._first_users.setdefault(tag, writer)
        split = _split_of(folder)
        if split and not own_split(tag.lower()) and set(map(_split_of, self._folders)) != {split}:
            return f"{split}/"
        # A closed writer belonged to an earlier training, and no longer holds its tags.
        is_taken = first.all_writers is not None and _folder(first) != folder
        return f"{os.path.basename(folder)}/" if is_taken else ""


def _folder(writer: Any) -> str:
    return str(getattr(writer, "log_dir", None) or getattr(writer, "logdir", "")).rstrip("/")


def _split_of(folder: str) -> str:
    """Return the `val` of `runs/val` or `runs/exp1_val`."""
    word = re.split(r"[\W_]", folder.lower())[-1]
    return word if re.fullmatch(SPLIT, word) else ""


def _wandb_log(_: Any, self: Any, data: Any, step: Any = None, *rest: Any, **more: Any) -> Logged:
    return data, step


def _trainer_log(_: Any, self: Any, logs: Any, *rest: Any, **more: Any) -> Logged:
    return logs, None


def _lightning_step(_: Any, results: Any, key: str, *rest: Any, **more: Any) -> Logged:
    """Take training batches only. Those of a validation share a step, so their mean counts."""
    metric = results[key]
    if not (results.training and metric.meta.on_step):
        return {}, None
    return {_lightning_name(metric.meta, on_step=True): metric._forward_cache}, None


def _lightning_epoch(value: Any, metric: Any) -> Logged:
    return {_lightning_name(metric.meta, on_step=False): value}, None


def _lightning_name(meta: Any, on_step: bool) -> str:
    numbered = meta.add_dataloader_idx and meta.dataloader_idx is not None
    suffix = f"/dataloader_idx_{meta.dataloader_idx}" if numbered else ""
    return f"{meta.forked_name(on_step)}{suffix}"
