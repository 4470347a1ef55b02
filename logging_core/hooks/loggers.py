"""Copies what a script gives to TensorBoard, W&B, Lightning, Keras and the HF Trainer."""

import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from explog.logging_core.active.columns import MAX_NAME_LENGTH, Columns, Report
from explog.logging_core.names import SPLIT, own_split
from explog.logging_core.patching import Depth

if TYPE_CHECKING:
    from explog.logging_core.log.values import Content

# Room for a value per layer of a large model, and half of what a log can hold.
MAX_COLUMNS = 2000
_MAX_NESTING = 16
_WRITER_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


class Loggers:
    """Each hook gets the result of a call, and then its arguments."""

    def __init__(self, report: Report, keep_media: Callable[[str, "Content"], None]) -> None:
        """`report` gets `logged/...` values: numbers, or copies of tensors on an accelerator."""
        self._keep_media = keep_media
        self.repeating = Depth()
        """Counts the methods under way that pass values on again, or log a sanity check's."""
        self._columns = Columns("logged", MAX_COLUMNS, report)
        self._writers = _SummaryWriters()
        self._summary_names: dict[str, str] = {}
        self._closed_figure: Any = None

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

    def made_summary(self, summary: Any, *args: Any, **more: Any) -> None:
        """Take a picture, a histogram or a text that a `SummaryWriter` has encoded."""
        if not self.repeating.depth:
            tag: Any = args[0] if args else more.get("tag", more.get("name"))
            writer = _calling_writer()
            name = tag if writer is None else self._writers.name(writer, tag)
            self._copy_media(name, _of_summary(summary.value[0]))

    def wandb_log(
        self, _: Any, run: Any, /, data: Any, step: Any = None, *rest: Any, **more: Any
    ) -> None:
        if not self.repeating.depth:
            values = dict(_scalars(data, True, (), self._wandb_media))
            self._columns.report(values, number=_step_number(step))

    def _wandb_media(self, name: str, value: Any) -> None:
        for item in value if isinstance(value, list | tuple) else [value]:
            if hasattr(item, "gcf"):  # It is `plt` itself.
                item, self._closed_figure = self._closed_figure or item.gcf(), None
            if not (hasattr(item, "to_json") or hasattr(item, "get_figure")):
                return
            self._copy_media(name, _of_wandb(item))

    def wandb_plot(self, obj: Any) -> None:
        """W&B closes the figure that it converts, after which `plt` stands for another."""
        if hasattr(obj, "gcf"):
            self._closed_figure = obj.gcf()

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

    def keras_epoch(self, _: Any, callbacks: Any, /, epoch: int, logs: Any = None) -> None:
        self._copy(logs or {})

    def lightning_step(self, _: Any, results: Any, key: str, *rest: Any, **more: Any) -> None:
        """Take training batches only. Those of a validation share a step, so their mean counts."""
        if results.training and (metric := results[key]).meta.on_step:
            name = _lightning_name(metric.meta, on_step=True)
            self._copy({name: metric._forward_cache}, is_read=False)

    def lightning_epoch(self, value: Any, metric: Any) -> None:
        self._copy({_lightning_name(metric.meta, on_step=False): value})

    def _copy_media(self, name: str, content: "Content | None") -> None:
        if content is not None and not content.problem:
            self._keep_media(f"logged/{str(name)[:MAX_NAME_LENGTH]}", content)

    def _copy(self, values: Mapping[Any, Any], step: object = None, is_read: bool = True) -> None:
        """`is_read` says that the library reads them too, so reading one on MPS adds no wait."""
        if not self.repeating.depth:
            self._columns.report(dict(_scalars(values, is_read)), number=_step_number(step))


def _scalars(
    values: Mapping[Any, Any],
    is_read: bool,
    path: tuple[str, ...] = (),
    on_other: Callable[[str, Any], None] | None = None,
) -> Iterator[tuple[str, Any]]:
    """Flatten `values`, and leave text, pictures, tables and the like to `on_other`."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            if len(path) < _MAX_NESTING:
                yield from _scalars(value, is_read, (*path, str(name)), on_other)
        elif (scalar := _scalar(value, is_read)) is not None:
            yield "/".join((*path, str(name))), scalar
        elif on_other:
            on_other("/".join((*path, str(name))), value)


def _scalar(value: Any, is_read: bool) -> Any:
    # These are imported late, so that a process which logs nothing starts quickly.
    import numbers

    from explog.logging_core.log.values import plain_number

    if hasattr(type(value), "is_cpu") and not (value.is_cpu or (is_read and value.is_mps)):
        # Reading it would wait for the device, and the script may yet change it in place.
        return value.detach().clone() if value.numel() == 1 and not value.is_meta else None
    is_number = isinstance(value, numbers.Number) or hasattr(type(value), "item")
    return plain_number(value) if is_number else None


def _of_summary(value: Any) -> "Content | None":
    from explog.logging_core.api import media

    if value.HasField("image"):
        return media.Image(value.image.encoded_image_string)
    if value.HasField("histo"):
        # A bucket has only its upper limit, and the outer ones reach beyond the values.
        low, high = value.histo.min, value.histo.max
        edges = [low, *(min(max(limit, low), high) for limit in value.histo.bucket_limit)]
        counts = list(value.histo.bucket)
        return (
            media.Binned(edges[1:], counts[1:])
            if counts[:1] == [0]
            else media.Binned(edges, counts)
        )
    texts = value.tensor.string_val
    return media.Text(texts[0].decode(errors="replace")) if texts else None


def _of_wandb(item: Any) -> "Content | None":
    from explog.logging_core.api import media

    wandb = sys.modules["wandb"]
    if isinstance(item, wandb.Image) and item._path:
        picture = media.Image(item._path, item._caption)
        if item._is_tmp:  # The script gave no file, so W&B's own says nothing of who may see it.
            picture.source = None
        return picture
    if hasattr(item, "get_figure"):
        return media.Image(item)
    if hasattr(item, "itertuples"):
        return media.Table(item.columns, item)
    if isinstance(item, wandb.Histogram):
        return media.Binned(item.bins, item.histogram)
    return media.Table(item.columns, item.data) if isinstance(item, wandb.Table) else None


def _calling_writer() -> Any:
    """Find the `SummaryWriter` on the stack. A wrapper where it writes would slow each scalar."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") in _WRITER_MODULES and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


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
