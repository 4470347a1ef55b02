"""The script's config: as its parser read it, and as other libraries give it or are given it."""

import os
import re
import sys
import weakref
from collections.abc import Callable, Container, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from explog.logging_core.active.project import CODE, CONFIGS, Project, is_library
from explog.logging_core.guard import muted, say
from explog.logging_core.masking import hidden, mask_command, secret_options, takes_secret
from explog.logging_core.patching import FAILED, Around, Depth
from explog.logging_core.runs import active

if TYPE_CHECKING:
    from explog.logging_core.active.training import Training

AddParsed = Callable[..., None]
"""Takes a parse of the command line, as `Record.add_parsed` does after its `run`."""

# They open a file in order to read it for their caller. `shutil`, which only copies it, does not.
_OPENERS = "pathlib|codecs|runpy|configparser|omegaconf|toml|gin"
# A folder may get a file for each sample.
_MAX_TABLES, _MAX_IN_FOLDER = 20, 5


class _Parsing(Depth):
    command_line = False
    """Whether the outermost parser at work was given the command line."""


class Parsers:
    def __init__(self, add_parsed: AddParsed, taken: Sequence[str]) -> None:
        """`taken` are the options, such as `--name`, that explog took from after the script."""
        self._add_parsed = add_parsed
        self._taken = list(taken)
        self._parsing = _Parsing()
        self._left_over: list[str] | None = None
        self._roots: weakref.WeakSet[Any] = weakref.WeakSet()
        """The parsers, and click's contexts, that were given the command line."""

    def argparse(self, parser: Any, /, args: Any = None, namespace: Any = None) -> Around:
        parsing = self._parsing
        if not parsing.depth:
            # A script may add a file's options to what the same parser has found.
            goes_on = namespace is not None and parser in self._roots and bool(args)
            parsing.command_line = goes_on or self._is_command_line(args)
        if parsing.command_line:
            options = parser._option_string_actions
            self._warn_of_clash(options)
            with_value = {o: action for o, action in options.items() if action.nargs != 0}
            _add_secrets([o for o, action in with_value.items() if takes_secret(action.dest)])
        parsing.depth += 1  # A subcommand's values end up in the outermost result.
        try:
            result = yield
        finally:
            parsing.depth -= 1
        if result is not FAILED and parsing.command_line and not parsing.depth:
            self._left_over = result[1]
            self._roots.add(parser)
            if not hasattr(result[0], "hydra_help"):  # Hydra's config comes with its job.
                can_follow = hasattr(type(result[0]), "__weakref__")
                reference = weakref.ref(result[0]) if can_follow else None
                self._add_parsed(dict(vars(result[0])), list(result[1]), reference)

    def click(self, command: Any, /, ctx: Any, args: Any) -> Around:
        if ctx.parent is None and self._is_command_line(args):
            self._roots.add(ctx)
        if ctx.find_root() not in self._roots:
            return
        self._warn_of_clash([option for each in command.params for option in each.opts])
        secret = {each.name: each for each in command.params if _is_secret(each)}
        for parameter in secret.values():
            _add_secrets([] if getattr(parameter, "is_flag", False) else parameter.opts)
        if (yield) is not FAILED and ctx.params:
            values = {k: hidden(v) if k in secret else v for k, v in ctx.params.items()}
            self._add_parsed(values, list(ctx.args))

    def fire_options(self, _: Any, words: Any, function: Any) -> None:
        self._add_parsed(dict(function.kwonlydefaults))

    def fire_call(self, result: Any, names: Any, *_: Any) -> None:
        positional, keywords, *_rest = result
        self._add_parsed(dict(zip(names, positional, strict=True)) | keywords)

    def docopt(self, result: Any, usage: Any = None, argv: Any = None, *_: Any, **__: Any) -> None:
        """Its keys are spelled as in the usage, and its numbers are text."""
        from explog.logging_core.runs.settings import guess_value

        if self._is_command_line(argv):
            names = (key.strip("-<>").replace("-", "_") for key in result)
            values = (guess_value(each) if type(each) is str else each for each in result.values())
            self._add_parsed(dict(zip(names, values, strict=True)))

    def _is_command_line(self, args: Any) -> bool:
        """Tell the command line, or what an earlier parser left of it, from other words."""
        if muted.depth:
            return False
        if not isinstance(args, list | tuple):
            return args is None
        words, given = list(args), sys.argv[1:]
        if not words:
            # Parsing nothing is also the way to ask a parser for its defaults.
            return args is self._left_over or not (given or _called_by_library())
        # Scripts put a file's options before the command line, or take a subcommand off it.
        shared = min(len(words), len(given))
        return words == self._left_over or (shared > 0 and words[-shared:] == given[-shared:])

    def _warn_of_clash(self, options: Container[str]) -> None:
        for option in [option for option in self._taken if option in options]:
            self._taken.remove(option)
            say(
                f"{option} went to explog, but the script has that option too; to give it to "
                f"the script, put it after --, as in: explog run SCRIPT -- {option} VALUE"
            )


class Configs:
    """Each hook gets the result of a call, and then its arguments."""

    def __init__(
        self, training: Callable[[], "Training | None"], add_parsed: AddParsed, project: Project
    ) -> None:
        self._training, self._add_parsed, self._project = training, add_parsed, project
        self._takes_trials = False
        self._tables: list[str] = []

    def hydra_start(self, _: Any, callbacks: Any, config: Any, **more: Any) -> None:
        from explog.logging_core.log.values import plain_args

        hydra = config.hydra
        is_sweep = "num" in hydra.job  # Outside a multirun, `num` is a missing value.
        overrides = list(hydra.overrides.task) if is_sweep else None
        if training := self._training():
            args = {key: value for key, value in plain_args(config).items() if key != "hydra"}
            choices = hydra.runtime.get("choices") or {}
            if own := {k: v for k, v in plain_args(choices).items() if not k.startswith("hydra/")}:
                args = {"hydra": own} | args
            training.record.begin_job(training.run, args, overrides)

    def hydra_end(self, _: Any, callbacks: Any, config: Any, job_return: Any, **more: Any) -> None:
        """Hydra catches a job's exception, prints it and exits, so Python never sees it."""
        has_failed = job_return.status.name == "FAILED"
        if training := self._training():
            training.record.end_job(job_return._return_value if has_failed else None)

    def absl(self, left_over: Any, flags: Any, *rest: Any, **more: Any) -> None:
        """Take the project's flags, and those of libraries that the command line has set."""
        values: dict[str, Any] = {}
        for module, defined in flags.flags_by_module_dict().items():
            is_own = not is_library(getattr(sys.modules.get(module), "__file__", None) or "")
            values |= {flag.name: flag.value for flag in defined if is_own or flag.present}
        if values:
            self._add_parsed(values, left_over[1:])

    def will_open(self, file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> None:
        if not isinstance(file, str | bytes | os.PathLike) or muted.depth:
            return
        path = os.fsdecode(file)
        if path.endswith(CONFIGS + CODE) and mode in ("r", "rb", "rt"):
            with self._project.guard:  # Also without a snapshot, for its settings and secrets.
                self._project.add_opened(path, not is_library(_caller(_OPENERS)))
        elif active.training and str(mode).startswith(("w", "a", "x")):
            with self._project.guard:
                self._add_table(active.training, path)

    def _add_table(self, training: "Training", path: str) -> None:
        from explog.logging_core.log.paths import LOG_ENDINGS

        is_events = "tfevents" in os.path.basename(path)  # TensorBoard's run is their folder.
        is_table = path.endswith(LOG_ENDINGS) and ".explog" not in path
        if (is_events or is_table) and len(self._tables) < _MAX_TABLES:
            path = os.path.abspath(os.path.dirname(path) if is_events else path)
            folder = os.path.dirname(path)
            beside = [each for each in self._tables if os.path.dirname(each) == folder]
            if path not in beside and len(beside) < _MAX_IN_FOLDER:
                self._tables = [*self._tables, path]
                training.run.add_facts(tables=self._tables)

    def wandb_init(self, run: Any, *rest: Any, **more: Any) -> None:
        self._add("wandb", run.config.as_dict())
        if training := self._training():
            training.record.late_configs["wandb"] = _wandb_config

    def wandb_update(self, _: Any, config: Any, *rest: Any, **more: Any) -> None:
        self._add("wandb", config.as_dict())

    def optuna_search(
        self,
        study: Any,
        /,
        func: Any,
        n_trials: Any = None,
        timeout: Any = None,
        n_jobs: int = 1,
        *rest: Any,
        **more: Any,
    ) -> Around:
        """Only while trials take turns is the latest sure to be the one that trains."""
        self._takes_trials = n_jobs == 1
        yield
        self._takes_trials = False
        if training := self._training():
            training.record.trial = dict

    def optuna_trial(self, trial: Any, *rest: Any, **more: Any) -> None:
        if self._takes_trials and (training := self._training()):
            training.record.trial = lambda: trial.params

    def trainer(self, _: Any, handler: Any, args: Any, *rest: Any, **more: Any) -> None:
        self._add("training_args", args)

    def lightning(self, _: Any, module: Any, *rest: Any, **more: Any) -> None:
        self._add("hparams", module.hparams)

    def _add(self, source: str, config: Any) -> None:
        from explog.logging_core.log.values import plain_config

        if training := self._training():
            training.record.add_config(training.run, source, plain_config(config))


def _wandb_config() -> object:
    """A script may assign to the config's attributes, or put a dict in its place."""
    config: Any = vars(sys.modules["wandb"]).get("config")
    return config.as_dict() if hasattr(type(config), "as_dict") else config


def _add_secrets(options: list[str]) -> None:
    """Learn what these options are given before the parse, which may fail."""
    if options:
        secret_options.update(options)
        mask_command(sys.argv)


def _is_secret(parameter: Any) -> bool:
    return getattr(parameter, "hide_input", False) or takes_secret(parameter.name or "")


def _called_by_library() -> bool:
    return bool(re.search("(site|dist)-packages", _caller("argparse|click|typer")))


def _caller(packages: str) -> str:
    """Return the file of the innermost frame that is neither explog's nor of these packages."""
    frame: FrameType | None = sys._getframe()
    while frame and (
        re.match(rf"(explog|{packages})\b", frame.f_globals.get("__name__") or "")
        or "_explog" in frame.f_code.co_varnames  # A function that was wrapped in place.
    ):
        frame = frame.f_back
    return frame.f_code.co_filename if frame else ""
