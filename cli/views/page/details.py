"""What the page says about one run, and about two, in the words of `summarize`, `show` and `diff`.

All of it is plain JSON, with every text made printable.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explog.cli.diff import code_diff
from explog.cli.views.summary import (
    PHASE_TIMES,
    phase_rows,
    profile_statements,
    profile_tables,
    rank_rows,
    remedy,
    shown_phases,
)
from explog.cli.views.terminal import shorten
from explog.logging_core.analysis.findings import Finding
from explog.logging_core.analysis.record import (
    Record,
    data_changes,
    rerun_words,
    shell_word,
    value_text,
)
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.settings import differing_keys
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.table import means, windows, zeroed
from explog.logging_core.analysis.units import UNKNOWN, duration, local_time, quantity, size
from explog.logging_core.log import format as fmt
from explog.logging_core.log.format import printable
from explog.logging_core.log.media import MediaItem
from explog.logging_core.log.record import OUTPUT, content_path, digest_of, read_content
from explog.logging_core.log.values import dotted

_SETUP = ("experiment_id", "command", "host", "git", "versions", "hardware", "loader", "clock")
PHASE_STRETCHES = 120
_MOST_RANKS = 8
_PROFILE_ROWS = 12
_MOST_CHECKPOINTS = 50
_LONGEST_TEXT = 600
_RANKS_NOTE = "After the median come the ranks that stopped early, then those that wait least."
# As many as page.css defines.
_TIMER_COLORS = 4

MayShow = Callable[[Path], bool]
"""Tells whether a file that a run has kept may go into the page."""


def is_own_file(path: Path) -> bool:
    """Tell whether a file of a record is there, and no link has led out of its `.explog/`."""
    state = next((parent for parent in path.parents if parent.name == ".explog"), path.parent)
    return os.path.isfile(path) and path.resolve().is_relative_to(state.resolve())


def lines_of(text: str) -> str:
    """Do as `printable`, but keep line ends and tabs."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


@dataclass(frozen=True)
class Verdict:
    """What the table of runs needs of a summary."""

    text: str
    error: str | None = None
    """The kind of the first finding that spoils the result."""
    has_findings: bool = False
    spoiled_at: int | None = None
    """The step from which its values say nothing about what a healthy run would log."""


def verdict_of(summary: Summary) -> Verdict:
    errors = [finding for finding in summary.findings if finding.is_error]
    has_failed = summary.status == "failed" and not errors
    return Verdict(
        text=printable(shorten((has_failed and summary.ending) or summary.verdict, _LONGEST_TEXT)),
        error=errors[0].kind if errors else None,
        has_findings=bool(summary.findings),
        spoiled_at=min((f.step for f in errors if f.metric and f.step is not None), default=None),
    )


def details_of(
    run: Run, summary: Summary, record: Record, may_show: MayShow, stretches: int = PHASE_STRETCHES
) -> dict[str, Any]:
    findings = [_finding(finding, record, may_show) for finding in summary.findings]
    tone = "good" if summary.is_all_clear else "plain"
    return {
        "ending": summary.ending and printable(shorten(summary.ending, _LONGEST_TEXT)),
        "traceback": summary.traceback and lines_of(summary.traceback),
        "findings": findings or [{"tone": tone, "message": summary.verdict, "remedy": []}],
        "notes": list(map(printable, summary.notes)),
        "figures": list(_figures(summary)),
        "phases": _phases(run, summary, stretches) if summary.phases else None,
        "profile": _profile(summary),
        "ranks": _ranks(summary) if len(summary.ranks) > 1 else None,
        "config": _pairs(summary.args, _as_json),
        "setup": _pairs(_setup(run, record), value_text),
        "command": _command(record),
        "checkpoints": _checkpoints(summary),
        "hasOutput": is_own_file(record.store / OUTPUT),
        "version": version_of(record),
    }


def _finding(finding: Finding, record: Record, may_show: MayShow) -> dict[str, Any]:
    pairs = ({"Seen": finding.evidence} | remedy(finding)).items()
    place, code = finding.location, None
    source = place and record.sources.get(place.file)
    if place and source and may_show(content_path(record.store, source.copy)):
        lines = (read_content(record.store, source) or b"").splitlines()
        code = b"".join(lines[place.line - 1 : place.line]).decode(errors="replace").strip()
    return {
        "tone": "bad" if finding.is_error else "warn",
        "message": printable(finding.message),
        "remedy": [(label, printable(text)) for label, text in pairs],
        "place": place and printable(place),
        "code": code and printable(shorten(code, _LONGEST_TEXT)),
    }


def _figures(run: Summary) -> Iterator[tuple[str, str]]:
    figures = (
        ("steps", quantity(run.steps)),
        ("samples", quantity(run.inputs)),
        ("wall time", duration(run.wall_time)),
        ("steady samples/s", quantity(run.steady_inputs_per_sec)),
        ("overall samples/s", quantity(run.inputs_per_sec)),
        ("steady tokens/s", quantity(run.steady_tokens_per_sec)),
        ("median step", duration(run.step_time.p50)),
        ("ranks", quantity(run.world_size if run.world_size > 1 else None)),
    )
    return (figure for figure in figures if figure[1] != UNKNOWN)


def _phases(run: Run, summary: Summary, stretches: int) -> dict[str, Any]:
    """Return the table of phases, and each one's seconds per step in stretches of the run."""
    timings, phases, rows = run.timings, shown_phases(summary)[0], []
    for index, (name, share, times) in enumerate(phase_rows(phases)):
        seconds = means(timings.per_step(zeroed(timings.seconds(name))), timings.spans, stretches)
        rows.append(
            {
                "name": printable(name),
                "color": name if name in fmt.PHASES else f"timer-{index % _TIMER_COLORS}",
                "share": round(phases[name].share, 4),
                "cells": [share, *times],
                "seconds": [each and float(f"{each:.4g}") for each in seconds],
            }
        )
    return {
        "heads": ["After warm-up" if summary.steady_phases else "Phase", "", "share", *PHASE_TIMES],
        "rows": rows,
        "ends": [part[-1] for part in windows(timings.rows[fmt.STEP], stretches)],
        "spans": [part.sum() for part in windows(timings.spans, stretches)],
    }


def _profile(summary: Summary) -> dict[str, Any] | None:
    if (profile := summary.profile) is None:
        return None
    statements = list(profile_statements(profile))
    if profile.trace:
        statements.append(("Trace", f"{profile.trace}, for ui.perfetto.dev"))
    return {
        "statements": [(label, printable(text)) for label, text in statements],
        "tables": [
            (heads, [[printable(cell.strip()) for cell in row] for row in rows])
            for heads, rows in profile_tables(profile, _PROFILE_ROWS)
        ],
    }


def _ranks(summary: Summary) -> dict[str, Any]:
    shown, rows = rank_rows(summary, _MOST_RANKS), []
    longest = max(sum(filter(None, rank.times)) for rank in shown) or 1
    for name, host, status, counts, times in shown:
        parts = zip(("data", "forward", "other"), ((t or 0) / longest for t in times), strict=True)
        cells = [*map(duration, times), *map(quantity, counts), printable(status), printable(host)]
        rows.append({"name": name, "parts": list(parts), "cells": cells})
    heads = ["Rank", "a usual step", "data", "compute", "waiting", "steps", "samples", "", "host"]
    note = _RANKS_NOTE if len(summary.ranks) > _MOST_RANKS else None
    return {"heads": heads, "rows": rows, "note": note}


def _setup(run: Run, record: Record) -> dict[str, Any]:
    setup: dict[str, Any] = {key: run.info.facts.get(key) for key in _SETUP}
    setup["command"] = " ".join(map(shell_word, setup["command"] or ()))
    setup["started"] = local_time(record.start_time)
    for kind, things in (("model", record.models), ("optimizer", record.optimizers)):
        setup |= {f"{kind} {n}" if n > 1 else kind: own for n, own in enumerate(things, 1)}
    return {key: value for key, value in setup.items() if value}


def _pairs(settings: Mapping[str, Any], spell: Callable[[Any], str]) -> list[tuple[str, str]]:
    return [(printable(k), printable(_short(spell(v)))) for k, v in dotted(settings).items()]


def _as_json(value: object) -> str:
    """Text has its quotes, so that `1` and `"1"` differ."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _short(text: str) -> str:
    """Long values that differ only in what is cut out must still differ."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{shorten(text, _LONGEST_TEXT)} #{digest_of(text.encode(errors='replace'))[:6]}"


def _command(record: Record) -> str | None:
    if not record.command:
        return None
    there = f"cd {shell_word(record.folder)} && " if record.folder else ""
    return printable(there + " ".join(rerun_words(record.command)))


def _checkpoints(summary: Summary) -> dict[str, Any] | None:
    shown = summary.checkpoints[-_MOST_CHECKPOINTS:]
    rows = [
        [printable(c.path), quantity(c.step), size(c.bytes), c.state.removeprefix("present")]
        for c in shown
    ]
    if earlier := len(summary.checkpoints) - len(shown):
        rows.insert(0, [f"{earlier:,} earlier ones; explog show --json lists them", "", "", ""])
    return {"heads": ["File", "step", "size", ""], "rows": rows} if rows else None


def output_of(record: Record, may_show: MayShow, most_bytes: int) -> dict[str, Any]:
    """Return the end of what the script has printed."""
    path = record.store / OUTPUT
    if not (may_show(path) and os.access(path, os.R_OK)):
        return {"note": "The output is its owner's alone. `explog show --output` prints it."}
    with path.open("rb") as file:
        start = file.seek(max(os.fstat(file.fileno()).st_size - most_bytes, 0))
        text = file.read(most_bytes).decode(errors="replace")
    if start and "\n" in text.rstrip():
        text = text.partition("\n")[2]
    note = "This is its end. `explog show --output` prints all of it." if start else None
    return {"text": lines_of(text.rstrip()), "note": note}


def media_item(item: MediaItem) -> dict[str, Any]:
    shown: dict[str, Any] = {"step": item.step, "caption": item.caption and printable(item.caption)}
    value = item.value
    if item.kind == "text":
        return shown | {"text": lines_of(value)}
    if item.kind == "table":
        rows = [[lines_of(_cell(cell)) for cell in row] for row in value["rows"] if row]
        return shown | {"columns": list(map(printable, value["columns"])), "rows": rows}
    if item.kind == "histogram":
        return shown | {part: list(map(float, numbers)) for part, numbers in value.items()}
    if (path := item.path) is None:
        return shown | {"missing": "The picture's file is gone."}
    if path.suffix == ".pdf":
        return shown | {"missing": "A PDF, which `explog show --media` writes out."}
    return shown | {"series": printable(item.name), "file": path.name}


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def version_of(record: Record) -> str:
    """Return what is the same for runs of the same packages, code and data."""
    sources = [(source.path, source.digest) for source in record.sources.values()]
    return digest_of(ascii([_packages(record), sources, record.data, record.not_kept]).encode())


def diff_of(old: Record, new: Record, may_show: MayShow) -> dict[str, Any]:
    whole = bool(old.packages and new.packages)
    before, after = (_packages(run) if whole else run.versions for run in (old, new))
    packages = [
        list(map(printable, (key, before.get(key, UNKNOWN), after.get(key, UNKNOWN))))
        for key in differing_keys([before, after])
    ]
    copies = (content_path(r.store, s.copy) for r in (old, new) for s in r.sources.values())
    code, notes = [], ["The packages are the same."] if whole and not packages else []
    if reason := old.not_kept or new.not_kept:
        notes.append(f"The code is not kept: {reason}.")
    elif not all(may_show(copy) for copy in copies if copy.exists()):
        notes.append("Some of the code is its owner's alone. `explog diff` compares it.")
    else:
        code = [line.plain for line in code_diff(old, new, ["the first run", "the second run"])]
        is_masked = any(s.masked_lines for run in (old, new) for s in run.sources.values())
        notes += [] if code else [f"The code is the same{', apart from secrets' * is_masked}."]
    data = list(map(printable, data_changes(old, new)))
    return {"data": data, "packages": packages, "code": code, "notes": notes}


def _packages(record: Record) -> dict[str, Any]:
    return {"python": record.versions.get("python"), **(record.packages or record.versions)}
