"""A SPEC names a sink and its options: `NAME[:key=value,...]`."""

import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from subprocess import PIPE
from typing import Any

from explog.logging_core.delivery import discovery
from explog.logging_core.delivery.children import borrowed_python, outlast_job_signals, start_child
from explog.logging_core.delivery.limits import stuck_after
from explog.logging_core.delivery.options import convert_options
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import describe_with_line
from explog.logging_core.masking import mask_command, scrub

_CLASS = re.compile(r"([^\W\d][\w.]*)(?::(.*))?", re.DOTALL)
_COMMA = re.compile(r"(?<!\\),")


@dataclass(frozen=True)
class SinkSpec:
    """A checked SPEC. It holds only text, so that another process can build the sink."""

    name: str
    """The SPEC without its options."""
    target: str
    """`module:Class` or `file.py:Class`."""
    options: dict[str, list[str]] = field(repr=False)
    folder: str
    """Where the SPEC was given. Relative paths begin there."""

    def __str__(self) -> str:
        """Return the SPEC with its secrets masked."""
        pairs = [f"{key}={value}" for key, values in self.options.items() for value in values]
        options = ",".join(pair.replace(",", r"\,") for pair in mask_command(pairs))
        return f"{self.name}:{options}" if options else self.name

    def load(self) -> tuple[type, dict[str, Any]]:
        """Return the sink's class and the keywords for its constructor."""
        str(self)  # From here on, this process's messages mask the secrets among the options.
        cls = discovery.load_class(self.target, Path(self.folder))
        try:
            return cls, convert_options(cls, self.options, Path(self.folder))
        except UsageError as error:
            raise UsageError(f"sink {self.name}: {error}") from None

    def create(self) -> Any:
        """Return the sink, whose own late imports will find its siblings."""
        sys.path.append(discovery.import_folder(self.target, Path(self.folder)))
        cls, keywords = self.load()
        return cls(**keywords)

    def sync_command(self, log: Path) -> str:
        """Return the command that, given in `folder`, delivers what this sink lacks of `log`."""
        shown = log.relative_to(self.folder) if log.is_relative_to(self.folder) else log
        return shlex.join(["explog", "sync", str(shown), "--sink", str(self)])


def parse_all(texts: Sequence[str]) -> list[SinkSpec]:
    """Parse SPECs here, or in explog's own Python if the script's has no sinks installed."""
    if not borrowed_python():
        return [parse_spec(text) for text in texts]
    child = start_child(__name__, os.environ, awaited=True, stdin=PIPE, stdout=PIPE)
    output = child.communicate(json.dumps(texts).encode())[0]
    if child.returncode:
        raise UsageError("explog's own Python could not check the sinks; try: explog sinks")
    answer = json.loads(output.splitlines()[-1])  # A sink's module may print when it is imported.
    if isinstance(answer, str):
        raise UsageError(answer)
    return [SinkSpec(**fields) for fields in answer]


def main() -> None:
    """Answer `parse_all`, as the child that it starts."""
    outlast_job_signals()
    try:
        answer: object = [asdict(parse_spec(text)) for text in json.load(sys.stdin)]
    except UsageError as error:
        answer = str(error)
    print(f"\n{json.dumps(answer)}")


def parse_spec(text: str) -> SinkSpec:
    """Find the sink and check its options, or raise `UsageError`."""
    name, _, rest = text.partition(":")
    target = discovery.installed_sinks().get(name)
    if target is None:
        if not (match := _CLASS.fullmatch(rest)):
            raise discovery.unknown_sink(mask_command([name])[0])
        name = target = f"{name}:{match[1]}"
        rest = match[2] or ""
    spec = SinkSpec(name, target, _split_options(name, rest), str(Path.cwd()))
    cls, keywords = spec.load()
    stuck_after()  # A bad limit is refused now as well, and not once training has begun.
    if names_its_destination(cls):
        try:
            cls(**keywords)
        except Exception as error:
            reason = str(error) if isinstance(error, UsageError) else describe_with_line(error)
            raise UsageError(scrub(f"sink {name}: {reason}")) from error
    return spec


def names_its_destination(cls: type) -> bool:
    """A sink with that property promises a constructor that only checks and remembers."""
    return isinstance(getattr(cls, "destination", None), property)


def _split_options(name: str, text: str) -> dict[str, list[str]]:
    options: dict[str, list[str]] = {}
    for number, pair in enumerate(filter(None, _COMMA.split(text)), 1):
        key, equals, value = pair.partition("=")
        if not equals:  # The text is not shown: it may be the rest of a secret.
            raise UsageError(
                rf"sink {name}: option {number} is not key=value; write a comma in a value as \, "
                "and see `explog sinks` for the keys"
            )
        options.setdefault(key.strip().replace("-", "_"), []).append(value.replace(r"\,", ","))
    return options
