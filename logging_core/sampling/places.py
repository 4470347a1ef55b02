"""Chooses the line of a stack that a user can act on, and sums up those that were sampled."""

import os
import re
import sysconfig
from collections import Counter, defaultdict
from itertools import takewhile
from typing import Any, NamedTuple

import explog
from explog.logging_core.log.format import PHASES
from explog.logging_core.sampling.stacks import Layer, Place

_PACKAGES = "-packages" + os.sep
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<")
_EXPLOG = os.path.dirname(explog.__file__) + os.sep
_KEPT = 12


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
        for place in takewhile(lambda each: each not in self._enclosing, stack):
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
            if _PACKAGES not in file and not file.startswith((_EXPLOG, *_PYTHON)):
                return file.removeprefix(self._folder), line, function
        return self.sample(stack).place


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
    for place, count in places.most_common(_KEPT):
        top.append(location(place) | {"samples": count})
        for (file, function), seen in insides[place].most_common(1):
            top[-1] |= {"inside": f"{function} of {file}"} if seen > count / 2 else {}
    named = [{"name": n, "type": kind, "samples": c} for (n, kind), c in layers.most_common(3)]
    return {"samples": samples.total(), "places": top} | ({"layers": named} if named else {})
