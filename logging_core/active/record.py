"""What a process below `explog run` keeps with each of its runs: config, sources and packages.

The process has one job, the script as a whole, and then each that Hydra runs in it.
"""

import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from explog.logging_core import masking
from explog.logging_core.active import output
from explog.logging_core.active.config_files import ConfigFiles
from explog.logging_core.active.constants import config_object, constants_of, simple_settings
from explog.logging_core.active.project import Project, file_of
from explog.logging_core.active.run import ActiveRun, moment_of
from explog.logging_core.exiting import is_multiprocessing_child, is_pool_worker, parent_pid
from explog.logging_core.guard import Guard, muted
from explog.logging_core.log.checksums import describe_data
from explog.logging_core.log.events import Data, Ending
from explog.logging_core.log.locks import supervisor_lock
from explog.logging_core.log.opening import Progress
from explog.logging_core.log.paths import record_folder
from explog.logging_core.log.record import (
    PUBLIC,
    Source,
    add_sources,
    content_path,
    digest_of,
    masked,
    mode_for_copy,
    restrict,
    write_packages,
)
from explog.logging_core.log.values import dotted, plain_args, plain_config
from explog.logging_core.log.writer import LogWriter
from explog.logging_core.masking import mask_args, mask_own_command
from explog.logging_core.runs.claims import open_own_log, read_claims
from explog.logging_core.runs.endings import FINISHED, ending_of
from explog.logging_core.runs.settings import Settings, guess_args, guess_value

_JOBS_WITHOUT_LOG = (
    "{} of Hydra's {} jobs began no training of their own. What they logged, if anything, is in "
    "another job's log."
)
_DATA_FOLDER = r"(?i)data|root|train|val|test|im(?:age|g)|corpus|input|ann|label"
_OUTPUT = r"(?i)(?<![a-z])(?:out|save|log|result|cache|tmp|work|resume|ckpt|checkpoint|model(?!\.))"
_MAX_DATA = 8
_RULES_CHANGED = os.stat(masking.__file__).st_mtime

_searched: set[str] = set()
"""The digests of the contents in which this process has found no secret."""


@dataclass
class Job:
    args: dict[str, Any] = field(default_factory=dict)
    overrides: list[str] | None = None
    """What sets a job of a multirun apart."""
    ending: Ending | None = None
    """The fields of its `exit` event, once Hydra has told how it ended."""
    has_log: bool = False
    parsed: dict[str, Any] = field(default_factory=dict)
    """Those of the arguments that a parser or Hydra gave."""

    def beside_parsed(self, source: str, config: dict[str, Any]) -> dict[str, Any]:
        """Name a library's values so that none replaces a parsed one that means something else.

        W&B makes text of what it does not know, such as a section of Hydra's config. A parser
        may leave as text what the script then makes a number.
        """

        def is_free(key: str, value: object) -> bool:
            own = self.parsed.get(key)
            return own in (None, value) or (isinstance(own, str) and guess_value(own) == value)

        return {
            key if is_free(key, value) else f"{source}.{key}": value
            for key, value in config.items()
            if not (self.parsed and value == self.parsed)  # As in `save_hyperparameters("cfg")`.
            if not (isinstance(own := self.parsed.get(key), dict | list) and value == str(own))
        }

    def own_command(self, settings: Settings, world_size: int) -> list[str] | None:
        """Return the command that runs this job alone, if the run's command does more."""
        if world_size > 1 or is_multiprocessing_child():
            return None
        if self.overrides is None:
            words = [] if settings.is_first_process() else sys.orig_argv[1:]
        else:
            start = len(sys.orig_argv) - len(sys.argv) + 1
            given = [word for word in sys.argv[1:] if word not in ("-m", "--multirun")]
            flags = [word for word in given if word[:1] == "-" or "=" not in word]
            words = [*sys.orig_argv[1:start], *flags, *self.overrides]
        return mask_own_command([sys.executable, *words]) if words else None


class Record:
    def __init__(self, settings: Settings, project: Project) -> None:
        self.settings, self._project = settings, project
        self._jobs = [Job()]
        self._job = self._jobs[0]
        """The job of the open log. A later job takes over only when its steps begin a new run."""
        self._args_at_open: dict[str, Any] = {}
        self._logs = 0
        self._left_over: dict[str, Any] | None = None
        """The options that each parser has left."""
        self._namespaces: list[tuple[Callable[[], object], dict[str, Any]]] = []
        """What argparse has returned, with the settings that were last seen in it."""
        self.late_configs: dict[str, Callable[[], object]] = {}
        """By their source, functions that give a config which the script may assign to."""
        self.trial: Callable[[], object] = dict
        """Gives the values that a search has drawn for the training that is under way."""
        self._config_files: ConfigFiles | None = None
        with project.guard:
            # A notebook's command line names the kernel's connection file.
            words = [] if "ipykernel" in sys.modules else mask_own_command(sys.argv[1:])
            self._config_files = ConfigFiles(project, words)

    # The config.

    def take_args(self, run: ActiveRun, args: dict[str, Any]) -> bool:
        """Add to the latest job's config, and tell whether that is the config of an open log."""
        self._jobs[-1].args.update(args)
        if is_due := run.is_open and self._job is self._jobs[-1]:
            self._keep_private(run.writer.path, args)
        return is_due

    def add_config(self, run: ActiveRun, source: str, config: dict[str, Any]) -> None:
        self._take_changes()
        run.add_args(self._jobs[-1].beside_parsed(source, config))

    def add_parsed(
        self,
        run: ActiveRun,
        parsed: dict[str, Any],
        left_over: Sequence[str] = (),
        namespace: Callable[[], object] | None = None,
    ) -> None:
        """Take a parser's result, the words that it left, and a weak reference to its namespace."""
        args = plain_args(parsed)
        left = guess_args(mask_own_command(left_over))
        earlier = left if self._left_over is None else self._left_over
        self._left_over = {key: value for key, value in left.items() if key in earlier}
        if namespace is not None:
            self._namespaces.append((namespace, simple_settings(parsed)))
        self._jobs[-1].parsed.update(args)
        run.add_args(args)
        if self._config_files is not None and len(self._jobs) == 1:
            self._config_files.read(args)
        self.settings.write_note(f"{os.getpid()}.args", self._jobs[-1].args)

    def begin_job(self, run: ActiveRun, args: dict[str, Any], overrides: list[str] | None) -> None:
        """Take the config of a Hydra job, and its overrides if it is one of several."""
        self._jobs.append(Job(dict(self._jobs[0].args), overrides))
        if self._job is self._jobs[0]:  # The script has logged before it called Hydra.
            self._job = self._jobs[-1]
            self._job.has_log = run.is_open
        elif run.is_open:
            self._keep_output(run)
            output.hold()
        self.add_parsed(run, args)

    def end_job(self, error: BaseException | None) -> None:
        job = self._jobs[-1]
        if error is not None:
            job.ending = ending_of(error)
        elif job.overrides is not None:  # A sweep exits with an error if any of its jobs had one.
            job.ending = FINISHED

    def has_job_ended(self) -> bool:
        return self._jobs[-1].ending is not None

    def named_paths(self) -> dict[str, str]:
        """Return the files and folders that the script's settings name, by the setting's key."""
        args = self._args_at_open or self._jobs[-1].args or guess_args(sys.argv[1:])
        words: dict[str, Any] = {}
        for key, value in dotted(args).items():
            items = enumerate(value) if isinstance(value, list) else ()
            words |= {key: value, **{f"{key}[{index}]": item for index, item in items}}
        return {
            key: os.path.abspath(path)
            for folder in (self.settings.start_folder, os.curdir)  # Hydra may have moved on.
            for key, word in words.items()
            if isinstance(word, str) and word
            if os.path.exists(path := os.path.join(folder, os.path.expanduser(word)))
        }

    def _all_args(self) -> dict[str, Any]:
        with Guard("settings that the script has changed are not recorded"):
            self._take_changes()
            for source, read in self.late_configs.items():
                self._job.args |= self._job.beside_parsed(source, plain_config(read()))
        if self._left_over is None:
            args = self._inherited_args()
            with Guard("the script's config object is not recorded"):
                used = config_object()
                args = {k: v for k, v in args.items() if k not in dotted(used)} | used
            args = args | self._job.args
        else:
            args = dict(self._job.args)
            args |= {key: value for key, value in self._left_over.items() if args.get(key) is None}
        if self._config_files is not None and len(self._jobs) == 1:
            with Guard("the settings in the config file are not recorded"):
                args = self._config_files.merged_with(args)
        with Guard("the trial's settings are not recorded"):
            if drawn := plain_config(self.trial()):
                args = args | self._job.beside_parsed("search", {"trial": drawn})
        return args

    def _take_changes(self) -> None:
        """Take what the script has assigned to its parsed arguments since the last look."""
        for reference, seen in self._namespaces:
            now = simple_settings(getattr(reference(), "__dict__", {}))
            changes = plain_args({k: v for k, v in now.items() if seen.get(k) != v})
            for args in (self._jobs[-1].args, self._jobs[-1].parsed):
                args.update(changes)
            seen.update(now)

    def _inherited_args(self) -> dict[str, Any]:
        """Return what the parent of an `mp.spawn` worker has parsed, or else the guess."""
        if is_multiprocessing_child():
            return dict(self.settings.read_note(f"{parent_pid()}.args", self.settings.args))
        return self.settings.args

    # The logs.

    def open_log(self, start_time: float | None, trains: bool) -> tuple[LogWriter, Progress]:
        self._job = self._jobs[-1]
        self._job.has_log = True
        self._learn_secrets()
        self._args_at_open = args = mask_args(self._all_args())
        writer, progress = open_own_log(self.settings, args, self._logs, start_time, trains)
        self._logs += 1
        self._keep_private(writer.path, args)
        return writer, progress

    def keep(self, run: ActiveRun) -> None:
        """Fill the record folder of a run whose log has just opened."""
        run.add_facts(pool_worker=is_pool_worker() or None)
        self._keep_output(run)
        for note in self._config_files.notes if self._config_files else ():
            run.add_note(masking.scrub(note))
        if not run.info.is_evaluating:
            self.keep_sources(run)

    def keep_sources(self, run: ActiveRun) -> None:
        """An evaluation keeps none, since they would replace those that were trained with."""
        facts, project = run.info.facts, self._project
        with project.guard:
            if facts["rank"] == 0:
                folder = record_folder(run.writer.path, facts["experiment_id"])
                _store(project, folder, self.settings.snapshot)
                command = self._job.own_command(self.settings, facts["world_size"])
                run.add_facts(job_command=command, import_path=_import_path(project) or None)
        with Guard("the script's constants are not recorded"):
            if facts["rank"] == 0 and self.settings.snapshot:
                run.add_facts(constants=constants_of(project, run.writer.path) or None)
        with Guard("the data files are not recorded"):
            if facts["rank"] == 0:
                run.add_facts(data=self._data(run.writer.path) or None)

    def _data(self, log: Path) -> dict[str, Data]:
        """Describe the inputs that the settings name. Outputs would differ in every run."""
        found: dict[str, Data] = {}
        for key, path in self.named_paths().items():
            name = f"{key} {os.path.basename(path)}"
            if os.path.isdir(path):
                is_input = re.search(_DATA_FOLDER, name) and not log.is_relative_to(path)
            else:
                is_input = os.path.isfile(path) and path not in self._project.files
            is_private = masking.is_secret_name(key) or masking.is_secret_name(Path(path).stem)
            if is_input and not (is_private or re.search(_OUTPUT, key)) and len(found) < _MAX_DATA:
                with muted, suppress(OSError):
                    found[key] = describe_data(path)
        return found

    def end_early(self, run: ActiveRun, moment: int, signals_until: float) -> None:
        """End a run at the `moment` at which the process went on to its next training."""
        if self._job is self._jobs[-1]:  # The script may have set that up with other arguments.
            run.write_args(self._args_at_open)
        self._end(run, FINISHED, moment, signals_until)

    def end_last(self, run: ActiveRun, error: BaseException | None) -> None:
        if self._job is not self._jobs[-1]:
            self._keep_output(run)
        if others := sum(not job.has_log for job in self._jobs[1:]):
            run.add_note(_JOBS_WITHOUT_LOG.format(others, len(self._jobs) - 1))
        self._end(run, ending_of(error), None, math.inf)

    def _end(self, run: ActiveRun, usual: Ending, moment: int | None, signals_until: float) -> None:
        ending, since = run.failure or self._job.ending or usual, self.settings.start_time
        run.end(run.with_signals(ending, moment_of(since), signals_until), moment)

    def restart_after_fork(self) -> None:
        self._logs = 0

    def is_supervised(self) -> bool:
        return supervisor_lock(Path(self.settings.log), self.settings.supervisor).is_held()

    def has_logs(self) -> bool:
        """Tell whether any process of this `explog run` has opened a log."""
        return bool(read_claims(self.settings))

    def log_of(self, pid: int) -> Path | None:
        return next((Path(c.log) for c in read_claims(self.settings) if c.pid == pid), None)

    def _learn_secrets(self) -> None:
        """Learn all there is to learn before line 1 is written, which sinks cannot take back."""
        masking.learn_environment()
        self.settings.share_secrets()
        with self._project.guard:
            for path in list(self._project.files):
                _copy_of(self._project, record_folder(Path(self.settings.log), "any"), path)

    def _keep_private(self, log: Path, args: dict[str, Any]) -> None:
        with Guard(f"{log} may be readable by more people than its config file"):
            files = self._config_files
            if files and (mode := files.mode_for_log(args, log.parent)) != PUBLIC and log.exists():
                restrict(log, mode)

    def _keep_output(self, run: ActiveRun) -> None:
        output.keep_with(run.writer.path, run.info.facts, self.settings.share_secrets)


def _store(project: Project, record: Path, with_sources: bool) -> None:
    """Fill a run's record folder. Files that the script imports later follow at once."""
    project.on_file = lambda path: None
    record.mkdir(parents=True, exist_ok=True)
    write_packages(record, _installed_packages())
    if with_sources:
        project.add(os.path.join(project.folder, ".project-root"))  # rootutils fails without it.
        project.on_file = lambda path: _store_files(project, record, [path])
        _store_files(project, record, list(project.files))


def _import_path(project: Project) -> list[str]:
    """Return the folders, besides the script's own, from which the project was imported.

    Without them, restored code would import today's files through an editable install.
    """
    folders = set()
    for name, module in list(sys.modules.items()):
        if (file := file_of(module)) and (path := project.place_of(file)) in project.files:
            ending = os.sep + name.replace(".", os.sep)
            if (stem := path.removesuffix("/__init__.py").removesuffix(".py")).endswith(ending):
                folders.add(stem.removesuffix(ending))
    script = os.path.dirname(os.path.realpath(file_of(sys.modules.get("__main__")) or "any"))
    return sorted(os.path.relpath(folder, project.folder) for folder in folders - {script})


def _installed_packages() -> dict[str, str]:
    """Take versions from the names of folders, since `importlib.metadata` needs 0.1 s and more."""
    packages: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError, TypeError):
            for entry in os.listdir(folder):
                if entry.endswith((".dist-info", ".egg-info")) and "-" in entry[:-10]:
                    name, version, *_ = entry.rpartition(".")[0].split("-")
                    packages.setdefault(re.sub("[_.]+", "-", name).lower(), version)
    return packages


def _store_files(project: Project, record: Path, paths: Iterable[str]) -> None:
    add_sources(record, [_copy_of(project, record, path) for path in paths])


def _copy_of(project: Project, record: Path, path: str) -> tuple[Source, bytes | None]:
    """Return a file's entry in the list of sources, and its masked content unless that is kept."""
    source = Source(os.path.relpath(path, project.folder), words=project.words.get(path, []))
    if (content := project.files[path]) is None:
        return replace(source, left_out="too large, or one too many"), None
    text = content.decode(errors="surrogateescape")
    stem, syntax = Path(path).name.partition(".")[0], masking.syntax_of(path)
    if masking.may_name_secret(stem):
        masking.learn_secrets_file(text, syntax)
    if syntax != "python" and masking.is_secret_name(stem):
        return replace(source, left_out="its name says that it holds secrets"), None
    mode = mode_for_copy(Path(path), record.parents[2])
    owner = None if mode == PUBLIC else os.geteuid()
    source = replace(source, digest=(digest := digest_of(content)), mode=mode, owner=owner)
    # What an earlier run has stored unchanged, by today's rules, needs no second search.
    copy = content_path(record, source.copy)
    is_kept = os.access(copy, os.R_OK) and copy.stat().st_mtime > _RULES_CHANGED
    if (is_kept or digest in _searched) and not masking.has_known_secret(text):
        return source, None if is_kept else content
    source, content = masked(source, content)
    _searched.update([] if source.masked_lines else [digest])
    return source, content
