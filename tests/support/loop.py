"""Plays a training loop, written as words, into the step logic under a fake clock.

    I D X    open an iterator, fetch a batch, find it exhausted. Lower case: the validation loader
    F G      call the model, or a second one, for training
    A        call the model in evaluation mode, with gradients
    N E T    call the model under no_grad, the same in evaluation mode, or a teacher
    L B Z S  a loss module, backward, zero_grad, save
    U V      update with the first optimizer, or the second. `[` and `]` put a closure inside U
    . P      time in no phase; print a value

A number after D is the batch's size, after F the model's input size, and after B the loss.
Every event that takes time takes one second.
"""

from explog.logging_core.capture.loop.lead import Call
from explog.logging_core.capture.loop.rounds import Rounds
from explog.logging_core.capture.loop.stretch import Loader

SECOND = 10**9
_CALLS = {
    "F": ((1, True), True),
    "G": ((2, True), True),
    "A": ((1, False), True),
    "N": ((1, True), False),
    "E": ((1, False), False),
    "T": ((3, False), False),
}


class Loop:
    def __init__(self, optimizers=1, division=None):
        self.division = division
        self.now = self.prints = 0
        self.rounds = Rounds(0)
        self.rounds.set_optimizers(0, optimizers)

    def play(self, words):
        for word in words.split():
            self._event(word[0], float(word[1:]) if word[1:] else None)
        return self

    def finish(self):
        self.rounds.finish(self.now)
        return self.steps

    @property
    def steps(self):
        return [step for step in self.rounds.steps.done if step.number]

    def _pass(self):
        self.now += SECOND
        return self.now

    def _event(self, letter, number):
        rounds, size = self.rounds, int(number or 8)
        iterator = 1 if letter.isupper() else 2
        match letter.upper():
            case "I":
                rounds.fetch(self.now, None)
                rounds.opened(self._pass(), iterator, Loader(iterator))
            case "D" | "X":
                rounds.fetch(self.now, iterator)
                rounds.fetched(self._pass(), iterator, (size,) if letter in "Dd" else None)
            case "U" | "V":
                rounds.update(self.now)
                rounds.updated(self._pass(), "UV".index(letter), 0.1)
            case "[":
                rounds.update(self.now)
            case "]":
                rounds.updated(self._pass(), 0, 0.1)
            case "Z":
                rounds.clear_gradients(self.now)
            case ".":
                self._pass()
            case "P":
                self.prints += 1
                rounds.note(self.now, {"printed": self.prints})
            case "L":
                rounds.call_plain(self.now, "loss")
            case "B":
                rounds.backward(self.now, number or 1.0, self.division)
            case "S":
                rounds.save(self.now)
            case _:
                rounds.call(self.now, Call(*_CALLS[letter], samples=size))
        if letter in "LBS" or letter in _CALLS:
            rounds.leave(self._pass())


def steps_of(words, optimizers=1):
    return Loop(optimizers).play(words).finish()


def seconds(*steps):
    """Return the steps' seconds by phase, without the phases that took none."""
    totals = {}
    for step in steps:
        for phase, time in step.times.items():
            totals[phase] = totals.get(phase, 0) + time // SECOND
    return {phase: time for phase, time in totals.items() if time}
