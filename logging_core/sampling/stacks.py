"""Takes another thread's stack at a fair moment, and finds the line that a user can act on.

It uses no signal and no trace function, and does not import torch.
"""

import gc
import os
import re
import sys
import sysconfig
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import attrgetter, is_not, methodcaller
from time import monotonic
from types import CodeType, FrameType
from typing import Any, NamedTuple

import explog
from explog.logging_core.log.format import PHASES
from explog.logging_core.threads import idle

Place = tuple[str, int, str]
"""A file, a line and a function. A stack is a list of them, the innermost first."""
Layer = tuple[str, str]
"""A module's name, as in `Net.blocks.3.norm`, and its class."""

# Looks are more frequent until there are enough to name a line. Each costs about 0.5 ms of this
# thread's CPU time. Odd intervals keep them out of step with a regular loop.
_FIRST_INTERVAL = 0.053
_LATER_INTERVAL = 0.251
_FIRST_LOOKS = 100
# Python's usual switch interval, which the wait for the GIL can take, and a little more.
_FAST_SWITCH_SECONDS = 0.006
_SHORT_SWITCH = 1e-4
_PACKAGES = "-packages" + os.sep
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<")
_EXPLOG = os.path.dirname(explog.__file__) + os.sep
_KEPT_PLACES = 12
# The names under which torch.compile, Fabric, FSDP and activation checkpointing keep the model.
_WRAPPED = ("_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

_call = methodcaller("__call__")
_is_given = partial(is_not, None)
_get_interval = sys.getswitchinterval
_changed: list[tuple[float, Any]] = []
"""While the switch interval is short: the script's own, and its `sys.getswitchinterval`."""


def wait_for_look(looks: int) -> None:
    """Sleep until the next look is due, and get the GIL at that very moment.

    A thread that simply wakes gets the GIL at the script's next torch call, and would blame that
    for all the Python code before it. So the GIL changes hands faster for the last milliseconds.
    """
    interval = _FIRST_INTERVAL if looks < _FIRST_LOOKS else _LATER_INTERVAL
    due = monotonic() + interval
    idle(interval - _FAST_SWITCH_SECONDS)
    if _changed:
        return
    _changed.append((usual := _get_interval(), sys.getswitchinterval))
    # A script that saves the interval, to put it back later, must not get explog's.
    sys.getswitchinterval = lambda: usual if _is_short() else _get_interval()
    sys.setswitchinterval(_SHORT_SWITCH)
    idle(max(due - monotonic(), _FAST_SWITCH_SECONDS / 6))
    _restore_interval()


def _is_short() -> bool:
    return abs(_get_interval() - _SHORT_SWITCH) < 2e-6


def _restore_interval() -> None:
    if _changed:
        if _is_short():  # Or the script has just set its own. Python rounds down to microseconds.
            sys.setswitchinterval(_changed[0][0] + 1e-7)
        sys.getswitchinterval = _changed.pop()[1]


os.register_at_fork(after_in_child=_restore_interval)


def stack_of(thread: int | None, modules: "list[weakref.ref[Any]] | None" = None) -> list[Place]:
    """Return a thread's stack. Add to `modules` those that it is calling, the innermost first.

    If the thread ran on while its frames were held here, their variables would die late, and on
    this thread. So they are taken, read and dropped by one chain of C functions, which runs no
    bytecode and so never gives up the GIL.
    """
    frames: list[FrameType] = []
    codes: list[CodeType] = []
    lines: list[int | None] = []
    innermost = map(methodcaller("get", thread), map(_call, [sys._current_frames]))
    outwards = takewhile(_is_given, accumulate(chain(innermost, repeat("f_back")), getattr))
    calls: list[Callable[[], object]] = [
        partial(frames.extend, outwards),
        partial(codes.extend, map(attrgetter("f_code"), frames)),
        partial(lines.extend, map(attrgetter("f_lineno"), frames)),
    ]
    if modules is not None:
        calls.append(partial(modules.extend, _called_modules(frames, codes)))
    calls.append(frames.clear)
    if gc.isenabled():  # A collection would run bytecode, and can deadlock Python 3.11 here.
        calls = [gc.disable, *calls, gc.enable]
    list(map(_call, calls))
    return [(c.co_filename, line or 0, c.co_name) for c, line in zip(codes, lines, strict=True)]


def _called_modules(frames: list[FrameType], codes: list[CodeType]) -> Iterator[Any]:
    """Return an iterator, all in C, that reads the lists only when it is asked."""
    is_call = map("_wrapped_call_impl".__eq__, map(attrgetter("co_name"), codes))
    variables = map(attrgetter("f_locals"), compress(frames, is_call))
    return map(weakref.ref, filter(_is_given, map(methodcaller("get", "self"), variables)))


def layer_of(modules: "Sequence[weakref.ref[Any]]") -> Layer | None:
    """Name the innermost module that is being called, unless it is the model itself."""
    if len(modules) < 2 or (outermost := modules[-1]()) is None:
        return None
    model = layer = unwrapped(outermost)
    path: list[str] = []
    for module in modules[-2::-1]:
        if found := _path_to(module, layer):
            path, layer = path + found[0], found[1]
    return (".".join([type(model).__name__, *path]), type(layer).__name__) if path else None


def _path_to(module: "weakref.ref[Any]", parent: Any) -> tuple[list[str], Any] | None:
    """Return the names that lead from `parent` to a module, and the module, without wrappers."""
    queue: list[tuple[list[str], Any]] = [([], parent)]
    seen, target = set(), id(module())  # A module that is made for one call is not kept alive.
    for path, each in queue:
        if id(each := unwrapped(each)) == target:
            return path, each
        if id(each) not in seen:
            seen.add(id(each))
            children = children_of(each).items()
            # This runs while it holds up the training, so a called child's siblings are left alone.
            for name, child in children:
                if id(child) == target:
                    return [*path, name], unwrapped(child)
            queue += [([*path, name], child) for name, child in children]
    return None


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


class Sample(NamedTuple):
    place: Place | None = None
    """The innermost line of the user's own, or failing that of a library."""
    inside: Place | None = None
    """The library's line that the user's had called."""
    layer: Layer | None = None
    span: str = ""
    """The call into torch that was open."""


class Places:
    def __init__(self, start_folder: str) -> None:
        self._folder = start_folder + os.sep
        self._enclosing: set[Place] = set()

    def add_enclosing(self, stack: list[Place]) -> None:
        """Leave out of all samples the calls around the training, such as `trainer.train()`."""
        self._enclosing.update(stack)

    def sample(self, stack: list[Place]) -> Sample:
        own = library = None
        # A line of the user's that is itself running counts. It may do more than call `backward`.
        running = [place for place in stack[:1] if _PACKAGES not in place[0]]
        inner = takewhile(lambda each: each not in self._enclosing, stack[len(running) :])
        for place in chain(running, inner):
            file = place[0]
            # The loop that asks a DataLoader for a batch is not what makes the batch slow.
            if place[2] in ("__next__", "_worker_loop") and f"{_PACKAGES}torch/" in file:
                break
            if file.startswith(_EXPLOG):
                continue
            if _PACKAGES in file:
                # Compiling runs through many libraries, so it is named by its entry point.
                if library is None or file.endswith("torch/_dynamo/convert_frame.py"):
                    library = file.rpartition(_PACKAGES)[2], *place[1:]
            elif not file.startswith(_PYTHON):
                own = file.removeprefix(self._folder), *place[1:]
                break
        return Sample(own, library) if own else Sample(library)

    def standing_at(self, stack: list[Place]) -> Place | None:
        """Return the line at which a thread hangs: for that, any line of the user's will do."""
        for file, line, function in stack:
            if is_users(file):
                return file.removeprefix(self._folder), line, function
        return self.sample(stack).place


def is_users(file: str) -> bool:
    return _PACKAGES not in file and not file.startswith((_EXPLOG, *_PYTHON))


def library_of(file: str) -> str | None:
    """Return the installed package that a file is part of, unless that is explog."""
    is_installed = _PACKAGES in file and not file.startswith(_EXPLOG)
    return file.rpartition(_PACKAGES)[2].partition(os.sep)[0] if is_installed else None


def location(place: Place) -> dict[str, Any]:
    return dict(zip(("file", "line", "function"), place, strict=True))


def hotspots(samples: Counter[tuple[str, Sample]]) -> dict[str, Any]:
    """Return the fields of a `hotspots` event, from samples by the phase that they fell in."""
    phases: dict[str, Counter[Sample]] = defaultdict(Counter)
    timers: dict[str, str] = {}
    for (phase, sample), count in samples.most_common():
        if phase not in PHASES:  # A timer inside a phase is still part of that phase.
            phase = timers.setdefault(phase, sample.span) or phase
        elif phase == "other" and sample.span == "forward":
            phase = "untimed_forward"
        phases[phase][sample] += count
    found = {phase: _summed(counts) for phase, counts in phases.items()}
    other = found.pop("other", None) or _summed(Counter())
    return other | {"phases": found, "timers": timers}


def _summed(samples: Counter[Sample]) -> dict[str, Any]:
    places: Counter[Place] = Counter()
    insides: dict[Place, Counter[tuple[str, str]]] = defaultdict(Counter)
    layers: Counter[Layer] = Counter()
    for (place, inside, layer, _), count in samples.items():
        if place:
            places[place] += count
        if place and inside:
            insides[place][inside[0], inside[2]] += count
        if layer:  # The same layer of every block is also counted as one, `blocks.*.norm`.
            for name in dict.fromkeys((layer[0], re.sub(r"\.\d+(?=\.)", ".*", layer[0]))):
                layers[name, layer[1]] += count
    top = []
    for place, count in places.most_common(_KEPT_PLACES):
        top.append(location(place) | {"samples": count})
        for (file, function), seen in insides[place].most_common(1):
            top[-1] |= {"inside": f"{function} of {file}"} if seen > count / 2 else {}
    named = [{"name": n, "type": kind, "samples": c} for (n, kind), c in layers.most_common(3)]
    return {"samples": samples.total(), "places": top} | ({"layers": named} if named else {})
