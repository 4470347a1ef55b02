"""Groups rounds into steps. A round runs from one update to the next; see `rounds.py`.

With one optimizer, each round is a step. With several, a step holds all the rounds on one batch or,
where no DataLoader marks the batches, one turn of every optimizer.
"""

from explog.logging_core.capture.loop.stretch import Stretch

# So many rounds in a row are no inner loop of one iteration: the other optimizers are idle.
MAX_ROUNDS = 32


class Steps:
    def __init__(self) -> None:
        self.done: list[Stretch] = []
        """Steps for the caller to take, and between them the stretches that are no step."""
        self.count = 0
        self.optimizers = 0
        self.held: list[Stretch] = []
        self.declared: tuple[int | None, int | None] | None = None
        """The samples and tokens of the step that `explog.step` began, once it has been called."""
        self._cycle: list[int] = []
        self._alone: int | None = None
        self._last_was_trained = False

    @property
    def are_rounds(self) -> bool:
        """Whether each round is a step."""
        return self.optimizers <= 1 and not self.held and self.declared is None

    @property
    def holds_batch(self) -> bool:
        """Whether the step in progress has made an update on a DataLoader's batch."""
        return bool(self.held) and self.held[0].loader is not None

    def add(self, ended: Stretch, new_batch: bool) -> None:
        """Take a round that has ended, and whether the next one has a new batch."""
        if self.declared is not None:
            self.held = [_merged([*self.held, ended])]
        elif not ended.trained:
            self._add_idle(ended)
        elif self.held or not (new_batch or self.optimizers <= 1):
            self._add_turn(ended, new_batch)
        else:
            self._emit(ended)

    def declare(self, samples: int | None, tokens: int | None) -> None:
        """End the step in progress and begin one. From now on, nothing else does."""
        self._release()
        self.declared = samples, tokens

    def finish(self) -> None:
        # A call at the bottom of the loop begins one step more than the script takes.
        if self.declared and self._last_was_trained and not any(r.trained for r in self.held):
            self.done += self.held
            self.held = []
        self._release()

    def _add_idle(self, idle: Stretch) -> None:
        if self.held:
            self.held[-1].extend(idle)
        else:
            self.done.append(idle)

    def _add_turn(self, ended: Stretch, new_batch: bool) -> None:
        before, turns = _turns(self.held), _turns([ended])
        if len(set(before)) > 1 and turns[:1] == before[:1] and not self.held[0].loader:
            self._cycle = before
            self._release()
        if turns != [self._alone]:
            self._alone = None
        self.held.append(ended)
        if len(self.held) > MAX_ROUNDS:
            self._alone = turns[0] if turns else None
        if (
            new_batch
            or self._alone is not None
            or len(self.held) > MAX_ROUNDS
            or len(set(turns)) >= self.optimizers
            or _turns(self.held) == self._cycle
        ):
            self._release()

    def _release(self) -> None:
        rounds, self.held = self.held, []
        if not rounds:
            return
        turns = _turns(rounds)
        on_one_batch = rounds[0].loader is not None and len(rounds) <= MAX_ROUNDS
        if self.declared or on_one_batch or turns == self._cycle or len(set(turns)) == len(turns):
            rounds = [_merged(rounds)]
        for step in rounds:
            self._emit(step)

    def _emit(self, step: Stretch) -> None:
        if self.declared:
            samples, tokens = step.declared = self.declared
            step.samples = step.samples if samples is None else samples
            step.tokens = step.tokens if tokens is None else (tokens,)
        self.count = step.number = self.count + 1
        self._last_was_trained = step.trained
        self.done.append(step)


def _turns(rounds: list[Stretch]) -> list[int]:
    return [update.optimizer for each in rounds for update in each.updates]


def _merged(rounds: list[Stretch]) -> Stretch:
    """Join rounds. Without a DataLoader, only those of the first optimizer bring new samples."""
    step = rounds[0]
    for later in rounds[1:]:
        same_optimizer = _turns([later])[:1] == _turns([step])[:1] or not step.updates
        if later.loader or (same_optimizer and not step.loader):
            step.add_samples(later.samples, later.tokens)
            step.loader = later.loader
        step.extend(later)
    return step
