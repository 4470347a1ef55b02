"""Decides which keys get a column, and which columns each header line names."""

import re
from collections.abc import Collection, Iterable

from explog.logging_core.log import format as fmt
from explog.logging_core.log.values import Refusal

# The columns that a summary is made of. They go first, and may use the spare columns.
_ESSENTIAL = re.compile(
    rf"(\D*[/_])?(loss|lr|acc|accuracy)(_\d)?|time_({'|'.join(fmt.PHASES)})|{fmt.TOKENS}|sys/\D*"
)
# Bounds the memory of a run that brings a new key in every row.
_MAX_REMEMBERED = 100_000


class Columns:
    """All the columns of one log, of which a single header line may name only some."""

    def __init__(self, names: Iterable[str], refuse: Refusal) -> None:
        self.names = dict.fromkeys(fmt.ordered_columns(names))
        self.left_out: set[str] = set()
        """Keys that were found to have no room."""
        self._refuse = refuse
        # Room is kept for the phases, because the first of them brings the others with it.
        phases = map(fmt.phase_column, fmt.PHASES)
        self._header_bytes = len(fmt.encode_header([*self.names, *phases]))
        self._cells_under_short_headers = 0

    def admit(self, keys: Collection[str]) -> list[str]:
        """Give new keys a column while there is room. Return those of `keys` that have one."""
        new = [key for key in keys if key not in self.names and key not in self.left_out]
        taken: set[str] = set()
        # Names that come by the thousand, such as `grad_norm/layer17`, tend to be the long ones.
        for key in sorted(new, key=lambda key: (not _ESSENTIAL.fullmatch(key), len(key))):
            room = fmt.MAX_COLUMNS + (fmt.SPARE_COLUMNS if _ESSENTIAL.fullmatch(key) else 0)
            size = self._header_bytes + len(fmt.encode_header([key]))
            if len(self.names) + len(taken) >= room:
                self._leave_out(key, f"a log has at most {fmt.MAX_COLUMNS:,} columns")
            elif size > fmt.MAX_RECORD_BYTES:
                self._leave_out(key, fmt.LINE_LIMIT)
            else:
                self._header_bytes = size
                taken.add(key)
        self.names.update({key: None for key in new if key in taken})
        return [key for key in keys if key in self.names]

    def header_for(self, keys: Collection[str]) -> tuple[str, ...]:
        """Return the header for a row that does not fit under the one in force.

        Naming all columns again for each new key would take quadratic time and space. So a wide
        log names only the row's own, until such rows have cost as much as a full header does.
        """
        self._cells_under_short_headers += len(keys)
        if len(self.names) > fmt.FEW_COLUMNS + self._cells_under_short_headers:
            return fmt.ordered_columns(keys)
        self._cells_under_short_headers = 0
        return fmt.ordered_columns(self.names)

    def _leave_out(self, key: str, reason: str) -> None:
        if not self.left_out:
            self._refuse(key[:100], f"{reason}, which leaves out any further keys too")
        elif len(self.left_out) >= _MAX_REMEMBERED:
            self.left_out.pop()
        self.left_out.add(key)
