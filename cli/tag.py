"""`explog tag`."""

from pathlib import Path

import click

from explog.cli.log_path import LOG, own_files
from explog.logging_core.errors import UsageError
from explog.logging_core.logfile.format import MAX_TEXT_LENGTH, encode_event, printable
from explog.logging_core.logfile.info import RunInfo
from explog.logging_core.logfile.locks import is_live
from explog.logging_core.logfile.names import checked_tags
from explog.logging_core.logfile.opening import take_over
from explog.logging_core.logfile.rewrite import append_as_secondary
from explog.logging_core.logfile.scanner import scan
from explog.logging_core.masking import scrub


@click.command()
@click.argument("logs", metavar="LOG...", type=LOG, nargs=-1, required=True)
@click.option("--add", "added", metavar="TAG", multiple=True, help="May be repeated.")
@click.option("--remove", "removed", metavar="TAG", multiple=True, help="May be repeated.")
@click.option("--note", metavar="TEXT", help="Replace the note; '' removes it.")
def command(
    logs: tuple[Path, ...], added: tuple[str, ...], removed: tuple[str, ...], note: str | None
) -> None:
    """Change the tags and the note of runs, also of live ones. Without options, print them."""
    checked_tags(added)
    if len(note or "") > MAX_TEXT_LENGTH:
        raise UsageError(f"a note has at most {MAX_TEXT_LENGTH:,} characters")
    for log in dict.fromkeys([own_files(log)[0] for log in logs]):
        info = RunInfo.of(scan(log))
        old_note = info.facts.get("note") or ""
        new_note = old_note if note is None else scrub(note)
        tags = [tag for tag in dict.fromkeys([*info.tags, *added]) if tag not in removed]
        if (tags, new_note) != (info.tags, old_note):
            _append(log.resolve(), {"tags": tags, "note": new_note})
        text = f"{log}: {', '.join(tags) or 'no tags'}" + (f" ({new_note})" if new_note else "")
        click.echo(printable(text))


def _append(log: Path, facts: dict[str, object]) -> None:
    log.open("ab").close()  # A writer would only warn of a file that it cannot change.
    if is_live(log):
        append_as_secondary(log, encode_event({"event": "facts", **facts}))
    else:
        writer, _ = take_over(log)  # This also mends a last line that a kill has cut off.
        writer.event("facts", **facts)
        writer.close(finished=False)
