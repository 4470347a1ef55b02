"""Copies the scalars that a script gives to TensorBoard, W&B, Lightning and the HF Trainer."""

import os
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from explog.logging_core.active.columns import Columns, Report
from explog.logging_core.names import SPLIT, own_split
from explog.logging_core.patching import Depth

# Room for a value per layer of a large model, and half of what a log can hold.
MAX_COLUMNS = 2000
_MAX_NESTING = 16


class Loggers:
    """Each hook gets the result of a call, and then its arguments."""

    def __init__(self, report: Report) -> None:
        """`report` gets `logged/...` values: numbers, or copies of tensors on an accelerator."""
        self.repeating = Depth()
        """Counts the methods under way that pass values on again, or log a sanity check's."""
        self._columns = Columns("logged", MAX_COLUMNS, report)
        self._writers = _SummaryWriters()
        self._summary_names: dict[str, str] = {}

    def opened_writer(self, _: Any, writer: Any, /, *rest: Any, **more: Any) -> None:
        if not self.repeating.depth:
            self._writers.folders.add(_folder(writer))

    def add_scalar(
        self,
        _: Any,
        writer: Any,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        *rest: Any,
        **more: Any,
    ) -> None:
        if not self.repeating.depth:
            self._copy({self._writers.name(writer, tag): scalar_value}, global_step)

    def add_scalars(
        self, _: Any, writer: Any, main_tag: str, tag_scalar_dict: Any, *rest: Any, **more: Any
    ) -> None:
        self.add_scalar(_, writer, main_tag, tag_scalar_dict, *rest, **more)

    def wandb_log(
        self, _: Any, run: Any, /, data: Any, step: Any = None, *rest: Any, **more: Any
    ) -> None:
        self._copy(data, step)

    def wandb_summary(self, _: Any, summary: Any, /, d: Any) -> None:
        """A final figure under the name of a curve is kept apart from that curve."""
        if not self.repeating.depth:
            names, values = self._summary_names, dict(_scalars(d, is_read=True))
            for name in values.keys() - names.keys():
                names[name] = f"summary/{name}" if name in self._columns else name
            self._copy({names[name]: value for name, value in values.items()})

    def predicted(
        self, _: Any, handler: Any, args: Any, state: Any, control: Any, metrics: Any, **more: Any
    ) -> None:
        """The Trainer's `predict` is about test data, also under a prefix that does not say so."""
        self._copy({k if own_split(k) else f"test/{k}": value for k, value in metrics.items()})

    def trainer_log(self, _: Any, trainer: Any, /, logs: Any, *rest: Any, **more: Any) -> None:
        self._copy(logs)

    def lightning_step(self, _: Any, results: Any, key: str, *rest: Any, **more: Any) -> None:
        """Take training batches only. Those of a validation share a step, so their mean counts."""
        if results.training and (metric := results[key]).meta.on_step:
            name = _lightning_name(metric.meta, on_step=True)
            self._copy({name: metric._forward_cache}, is_read=False)

    def lightning_epoch(self, value: Any, metric: Any) -> None:
        self._copy({_lightning_name(metric.meta, on_step=False): value})

    def _copy(self, values: Mapping[Any, Any], step: object = None, is_read: bool = True) -> None:
        """`is_read` says that the library reads them too, so reading one on MPS adds no wait."""
        if not self.repeating.depth:
            self._columns.report(dict(_scalars(values, is_read)), number=_step_number(step))


def _scalars(
    values: Mapping[Any, Any], is_read: bool, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Flatten `values`, and leave out text, images, tables and the like."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            if len(path) < _MAX_NESTING:
                yield from _scalars(value, is_read, (*path, str(name)))
        elif (scalar := _scalar(value, is_read)) is not None:
            yield "/".join((*path, str(name))), scalar


def _scalar(value: Any, is_read: bool) -> Any:
    # These are imported late, so that a process which logs nothing starts quickly.
    import numbers

    from explog.logging_core.log.values import plain_number

    if hasattr(type(value), "is_cpu") and not (value.is_cpu or (is_read and value.is_mps)):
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
        self.folders: set[str] = set()
        self._names: dict[tuple[str, str], str] = {}
        self._first_users: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def name(self, writer: Any, tag: str) -> str:
        key = _folder(writer), tag
        if key not in self._names and len(self._names) < 4 * MAX_COLUMNS:
            self._names[key] = self._prefix(writer, str(tag)) + str(tag)
        return self._names.get(key, tag)

    def _prefix(self, writer: Any, tag: str) -> str:
        folder, first = _folder(writer), self._first_users.setdefault(tag, writer)
        split = _split_of(folder)
        if split and not own_split(tag.lower()) and set(map(_split_of, self.folders)) != {split}:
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


def _lightning_name(meta: Any, on_step: bool) -> str:
    numbered = meta.add_dataloader_idx and meta.dataloader_idx is not None
    suffix = f"/dataloader_idx_{meta.dataloader_idx}" if numbered else ""
    return f"{meta.forked_name(on_step)}{suffix}"
