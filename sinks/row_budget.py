"""Thins a run to what W&B advises: 1,000 rows a minute, and 500,000 in all."""

import math
from typing import Any

Row = dict[str, Any]

ROWS_PER_MINUTE = 1000
# A run may get this far ahead of the rate, so a short run and a burst arrive whole.
BURST_ROWS = 5000
# A thinned run goes at half the rate, because the script's own W&B run shares the quota.
_THINNED_COST = 2
# Nobody knows how long a run will be. From here on the rate keeps halving, so that a run of four
# months still ends within the 500,000.
_SLOWER_FROM = 400_000
_HALVING_ROWS = 7000
# A key is rare if it comes in at most one row of this many, or for so many values in a row.
_RARE_GAP = 50
_RARE_BURST = 1000


class RowBudget:
    """Chooses which rows to send. It goes by the rows' own times, so `sync` thins as a live run.

    Of the rows that it holds back, it later sends the latest with each key. So no kind of row is
    starved by another, and every curve ends on its last value.
    """

    def __init__(self) -> None:
        self.sent = 0
        self.has_thinned = False
        self._allowance: float = BURST_ROWS
        self._time = math.inf
        self._rows = 0
        self._keys: dict[tuple[str, bool], tuple[int, float]] = {}
        """The last row that had each key, and how many more of its values count as rare."""
        self._held: dict[str, tuple[int, Row]] = {}

    def take(self, row: Row, wall_time: float | None) -> list[Row]:
        """Return the rows to send now. Rows without a time are taken to come at the full rate."""
        earned = 1.0
        if wall_time is not None:
            earned = max(wall_time - self._time, 0) * ROWS_PER_MINUTE / 60
            self._time = wall_time
        earned *= 0.5 ** (max(self.sent - _SLOWER_FROM, 0) / _HALVING_ROWS)
        self._allowance = min(self._allowance + earned, BURST_ROWS)
        self._rows += 1
        self._held |= dict.fromkeys(row, (self._rows, row))
        if self._has_rare_value(row) or self._allowance >= 1:
            return self.release()
        self.has_thinned = True
        return []

    def release(self) -> list[Row]:
        """Return the rows that are held back, in their order."""
        rows, self._held = dict(self._held.values()), {}
        is_thinning = self.has_thinned and self._allowance < BURST_ROWS / 2
        cost = len(rows) * (_THINNED_COST if is_thinning else 1)
        self._allowance = max(self._allowance - cost, -ROWS_PER_MINUTE)
        self.sent += len(rows)
        return [rows[number] for number in sorted(rows)]

    def _has_rare_value(self, row: Row) -> bool:
        """A key's values that are not finite count apart from its others, and so are rare too."""
        found = False
        for name, value in row.items():
            kind = (name, isinstance(value, float) and not math.isfinite(value))
            last_row, credit = self._keys.get(kind, (self._rows, _RARE_BURST))
            credit += (self._rows - last_row) / _RARE_GAP - 1
            found |= credit >= 0
            self._keys[kind] = self._rows, min(max(credit, 0), _RARE_BURST)
        return found
