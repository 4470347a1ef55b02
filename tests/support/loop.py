"""Plays a training loop, written as words, into the step logic under a fake clock.

    I D X    open an iterator, fetch a batch, find it exhausted. Lower case: the validation loader
    F G      call the model, or a second one, for training. Lower case: no loss depends on the call
    A Q      call the model with gradients: in evaluation mode, or on an input that requires them
    N E T    call the model under no_grad, the same in evaluation mode, or a teacher
    W        call the model in evaluation mode on tokens
    L B Z S  a loss module, backward, zero_grad, save
    U V      update with the first optimizer, or the second. `[` and `]` put a closure inside U
    . P      time in no phase; print a value
    3( )     a loop of three turns

A number after D is the batch's size, after F the model's input size, and after B the loss.
Every event that takes time takes one second.
"""

from explog.logging_core.steps import events as ev
from explog.logging_core.steps.boundaries import StepTracker
from explog.logging_core.steps.phases import charge

SECOND = 10**9
_CALLS = {
    "F": (1, True, True),
    "G": (2, True, True),
    "A": (1, False, True),
    "Q": (1, True, True),
    "N": (1, True, False),
    "E": (1, False, False),
    "W": (1, False, False),
    "T": (3, False, False),
}


class Loop:
    def __init__(self, optimizers=1, divisor=None):
        self.divisor = divisor
        self.now, self.prints = SECOND, 0
        self.tracker = StepTracker()
        self.events = []
        self._add(None, ev.OPTIMIZERS, (optimizers, False))
        self._phase, self._closures = "other", 0
        self._sources, self._calls = {}, []

    def play(self, words):
        self._run(words.split(), 0, ())
        return self

    def declare(self, samples):
        self._add("other", ev.DECLARED, (samples, None))
        return self

    def finish(self, interrupted=False):
        self.tracker.finish(self.now, interrupted)
        return self.steps

    @property
    def steps(self):
        return [step for step in self.tracker.done if step.number]

    def _run(self, words, index, loops):
        """Play words up to the end of their loop, and return the index after it."""
        while index < len(words) and (word := words[index]) != ")":
            if word.endswith("("):
                inner = (*loops, (0, 2 * index, True))
                (index,) = {self._run(words, index + 1, inner) for _ in range(int(word[:-1]))}
            else:
                site = (*loops, (0, 2 * index, False))
                self._event(word[0], float(word[1:]) if word[1:] else None, site)
                index += 1
        return index + 1

    def _add(self, phase, kind=ev.END, fact=None):
        self.events.append((self.now if phase else 0, phase, kind, fact))
        self.tracker.add(self.events[-1:])

    def _span(self, phase, kind, fact=None, end=()):
        self._add(phase, kind, fact)
        self.now += SECOND
        self._add(self._phase, *end)

    def _source(self, loader, is_new):
        if is_new or loader not in self._sources:
            alive = tuple(source.key for key, source in self._sources.items() if key != loader)
            self._sources[loader] = ev.Source(self.now, ev.Loader(loader), alive, wrapped=True)
        return self._sources[loader]

    def _update(self, number, site):
        self._calls, self._closures = [], 0
        optimizer = ev.Optimizer(number, models=(number,), others=(3 - number,))
        return ev.UPDATED, ev.Update(optimizer, 0.1, site=site)

    def _event(self, letter, number, site):
        size, loader = int(number or 8), 1 if letter.isupper() else 2
        match letter.upper():
            case "I":
                self._source(loader, is_new=True)
                self._span("data", ev.FETCH)
            case "D" | "X":
                counts = (size, (size,)) if letter in "Dd" else (None, None)
                batch = ev.Batch(self._source(loader, is_new=False), *counts, site)
                self._span("data", ev.FETCH, end=(ev.BATCH, batch))
            case "U" | "V":
                self._span("optimizer", ev.UPDATE, end=self._update("UV".index(letter) + 1, site))
            case "[":
                self._phase = "optimizer"
                self._add("optimizer", ev.UPDATE)
            case "]":
                self._phase, self.now = "other", self.now + SECOND
                self._add("other", *self._update(1, site))
            case "Z":
                self._add(None, ev.CLEARED, True)
            case ".":
                self.now += SECOND
            case "P":
                self.prints += 1
                self._add(None, ev.VALUES, {"printed": self.prints})
            case "L":
                self._span("loss", ev.OTHER_CALL)
            case "B":
                backward, self._calls = ev.Backward(self._calls, number or 1.0, self.divisor), []
                backward.in_closure = self._phase == "optimizer"
                self._closures += backward.in_closure
                if self._closures > 1:
                    self._span("backward", ev.OTHER_CALL)
                else:
                    self._span("backward", ev.BACKWARD, backward)
            case "S":
                self._span("checkpoint", ev.END)
            case name:
                call = ev.Call(*_CALLS[name], rows=size, input_grad=name == "Q", site=site)
                call.tokens = 20 if name == "W" else None
                self._calls += [call] * (call.grad and letter.isupper())
                self._span("forward", ev.CALL, call)


def steps_of(words, optimizers=1):
    return Loop(optimizers).play(words).finish()


def seconds(*steps):
    """Return the steps' seconds by phase, without the phases that took none."""
    totals = {}
    for step in steps:
        for phase, time in charge(step)[0].items():
            totals[phase] = totals.get(phase, 0) + time // SECOND
    return {phase: time for phase, time in totals.items() if time}


def losses(step):
    return [sum(terms) / float(divisor) for _, _, terms, divisor in step.losses]
