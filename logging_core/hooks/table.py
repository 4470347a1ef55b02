"""The one list of what explog wraps in a script's process. docs/patches.md shows it to users.

Each group is named for what is lost if it fails, as when a private name has moved: a fault turns
off that group alone. Hooks on modules would be pickled with them, and torch.compile would trace
them, so the functions themselves are wrapped.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from explog.logging_core.guard import Guard, muted
from explog.logging_core.hooks import exits
from explog.logging_core.hooks.config import Configs, Parsers
from explog.logging_core.hooks.console import Console, as_part_of_logging
from explog.logging_core.hooks.goals import Declarations
from explog.logging_core.hooks.loggers import Loggers
from explog.logging_core.hooks.own_log_file import OwnLogFile
from explog.logging_core.hooks.pictures import SavedPictures
from explog.logging_core.patching import (
    Around,
    Function,
    InPlace,
    Table,
    Wrapper,
    after,
    around,
    before,
    timed,
)

if TYPE_CHECKING:
    from explog.logging_core.active.project import Project
    from explog.logging_core.active.training import Training
    from explog.logging_core.hooks.torch_state import TorchState
    from explog.logging_core.sampling.profiler import Profiler

_KERAS_EPOCH = "keras.src.callbacks.callback_list:CallbackList.on_epoch_end"
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_DEEPSPEED = "deepspeed.runtime.engine:DeepSpeedEngine"
_SB3 = "stable_baselines3.common"
_SCHEDULERS = "torch.optim.lr_scheduler"
_LOADING = "torch.utils.data.dataloader"
_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel"


def of_torch(state: "TorchState") -> Table:
    from explog.logging_core.hooks import autograd, batches  # These import torch.
    from explog.logging_core.hooks.observer import Observer

    def phase(span: str, begin: Function, end: Function = Observer.end) -> Wrapper:
        return timed(span, state.threads, begin, end)

    def saver(original: Function, guard: Guard) -> Function:
        timed_save = phase("checkpoint", Observer.begin_checkpoint)(original, guard)
        return around(files.save)(timed_save, guard)

    files, updates, swap = state.files, state.updates, state.call_swap
    forward = timed("forward", state.threads, Observer.begin_call, Observer.end_call, swap)
    scaled_update = phase("optimizer", Observer.begin_scaled_update, Observer.end_update)
    return {
        "data loading is not timed": {
            f"{_LOADING}:_BaseDataLoaderIter.__next__": (
                phase("data", Observer.begin_fetch, Observer.end_fetch)
            ),
            f"{_LOADING}:_BaseDataLoaderIter._next_index": after(batches.note_indices),
            f"{_LOADING}:DataLoader.__iter__": phase("data", Observer.begin_fetch),
            f"{_LOADING}:DataLoader._get_iterator": after(state.began_loading),
            # A worker calls this first of all.
            "torch.utils.data._utils.signal_handling:_set_worker_signal_handlers": (
                after(state.became_worker)
            ),
        },
        # While the outermost call lasts, the method has its stock code back. So submodules run
        # none of explog's, and a deep model costs no more than a single layer.
        "forward passes are not timed": {"torch.nn:Module.__call__": InPlace(forward, swap)},
        "backward passes are not timed, and the loss is not logged": {
            "torch.autograd:_engine_run_backward": phase("backward", Observer.begin_backward),
            "torch.autograd.graph:saved_tensors_hooks.__enter__": after(autograd.note_hooks),
        },
        "updates are not timed, so each backward pass is a step": {
            # torch passes the `step` of each optimizer class through this function.
            "torch.optim:Optimizer.profile_hook_step": partial(
                updates.time_steps, phase("optimizer", Observer.begin_update, Observer.end_update)
            ),
            "torch.optim:Optimizer.__init__": after(updates.made_optimizer),
            "torch.optim:Optimizer.zero_grad": after(state.cleared_gradients),
            "torch.nn:Module.zero_grad": after(state.cleared_gradients),
            "torch.nn:Parameter.__deepcopy__": after(state.optimizers.copied),
            f"{_DEEPSPEED}._take_model_step": (
                phase("optimizer", Observer.begin_engine_update, Observer.end_update)
            ),
            "torch.distributed.checkpoint.state_dict:_init_optim_state": around(_unseen),
        },
        "the loss may include a scaler's scale": {
            "torch.amp:GradScaler.__init__": partial(
                updates.watch_scalers, {"scale": after(state.scaled_loss), "step": scaled_update}
            ),
            f"{_DEEPSPEED}.backward": before(state.will_scale_loss),
        },
        "grad_norm is not logged": {
            "torch.nn.utils:clip_grad_norm_": after(state.clipped_gradients),
            f"{_FSDP}.clip_grad_norm_": after(state.clipped_gradients),
        },
        "checkpoints are neither timed nor logged": {
            "torch:save": saver,
            "torch:load": around(files.load),
            "safetensors.torch:save_file": saver,
            "safetensors.torch:save": after(files.serialized),
            "safetensors.torch:load_file": around(files.load),
            "torch.distributed.checkpoint:save": saver,
            "torch.distributed.checkpoint:load": around(files.load),
            **{  # Lightning has torch save into memory.
                f"{package}.plugins.io.torch_io:TorchCheckpointIO.save_checkpoint": (
                    around(files.save_by_method)
                )
                for package in ("lightning.fabric", "lightning_fabric")
            },
            f"{_SB3}.save_util:save_to_zip_file": around(files.save_archive),
            f"{_SB3}.save_util:load_from_zip_file": around(files.load_archive),
            "torch.nn:Module.load_state_dict": after(files.restored),
            "os:rename": after(files.renamed),
            "os:replace": after(files.renamed),
            # In Python 3.10, pathlib has its own references to the functions of `os`.
            "pathlib:Path.rename": after(files.renamed),
            "pathlib:Path.replace": after(files.renamed),
            "shutil:move": after(files.renamed),
            "shutil:copyfile": after(files.copied),
        },
        "env_steps is not logged": {
            # `gymnasium.make` puts this one wrapper around each environment.
            "gymnasium.wrappers:OrderEnforcing.step": after(state.environments.stepped),
            "gymnasium.vector:SyncVectorEnv.step": around(state.environments.step_vector),
            "gymnasium.vector:AsyncVectorEnv.step": around(state.environments.step_vector),
            f"{_SB3}.base_class:BaseAlgorithm._setup_learn": (
                around(state.environments.set_up_learning)
            ),
        },
        "a training that a caught error has ended may read as finished": {
            "gc:collect": after(state.freed_memory),
            "torch.cuda:empty_cache": after(state.freed_memory),
        },
        "replays of CUDA graphs are not counted": {
            "torch.cuda:CUDAGraph.capture_begin": around(state.begin_capture),
            "torch.cuda:CUDAGraph.capture_end": around(state.end_capture),
            "torch.cuda:CUDAGraph.replay": (
                phase("graph", Observer.begin_replay, Observer.end_replay)
            ),
            "torch.cuda:make_graphed_callables": around(_unseen),
        },
        "some silent bugs are not looked for": {
            "torch.optim:Optimizer.__init__": after(state.bugs.made_optimizer),
            f"{_SCHEDULERS}:LRScheduler.__init__": after(state.bugs.made_scheduler),
            f"{_SCHEDULERS}:ReduceLROnPlateau.__init__": after(state.bugs.made_scheduler),
            "torch.nn.parallel:DistributedDataParallel.__init__": after(state.bugs.made_replica),
            "torch.nn.utils:clip_grad_value_": (
                InPlace(after(state.bugs.clipped_values), state.bugs.clip_swap)
            ),
        },
        "ranks that share their samples are not told apart": {
            "torch.distributed.device_mesh:DeviceMesh.__init__": after(state.made_mesh)
        },
    }


def of_profiler(profiler: "Profiler") -> Table:
    return {
        "the profile may fail beside the script's own": {
            "torch.autograd.profiler:_prepare_profiler": before(profiler.make_way),
            "torch.autograd.profiler:_enable_profiler": before(profiler.make_way),
            "torch.utils:swap_tensors": before(profiler.before_swap),
        }
    }


def of_loggers(loggers: Loggers) -> Table:
    repeats = around(loggers.repeating.count)
    hugging_face = "transformers.integrations.integration_utils"
    return {
        "values given to SummaryWriter are no longer captured": {
            f"{package}.writer:SummaryWriter.{method}": after(hook)
            for package in ("torch.utils.tensorboard", "tensorboardX")
            for method, hook in {
                "__init__": loggers.opened_writer,
                "add_scalar": loggers.add_scalar,
                "add_scalars": loggers.add_scalars,
            }.items()
        },
        "media given to SummaryWriter are no longer kept": {
            f"{package}.summary:{kind}": after(loggers.made_summary)
            for package in ("torch.utils.tensorboard", "tensorboardX")
            for kind in ("image", "image_boxes", "video", "histogram", "histogram_raw", "text")
        },
        "values given to wandb.log are no longer captured": {
            "wandb.sdk.wandb_run:Run.log": after(loggers.wandb_log),
            "wandb.sdk.lib.noop_run:NoopRun.log": after(loggers.wandb_log),  # W&B is disabled.
        },
        "figures given to wandb.log as `plt` may be blank": {
            "wandb.util:matplotlib_to_plotly": before(loggers.wandb_plot),
        },
        "values given to wandb.summary are no longer captured": {
            "wandb.sdk.wandb_summary:SummaryDict.update": after(loggers.wandb_summary),
        },
        "values given to the Trainer's log are no longer captured": {
            "transformers.trainer:Trainer.log": after(loggers.trainer_log),
            "transformers.trainer_callback:CallbackHandler.on_predict": after(loggers.predicted),
            f"{hugging_face}:TensorBoardCallback.on_log": repeats,
            f"{hugging_face}:WandbCallback.on_log": repeats,
        },
        "the scores of Keras' epochs are no longer captured": {
            _KERAS_EPOCH: after(loggers.keras_epoch)
        },
        # Below `self.log` the values are reduced and named, and torch.compile is already off.
        "values given to Lightning's self.log are no longer captured": {
            f"{package}.{target}": wrapper
            for package in _LIGHTNING
            for folder in ["trainer.connectors.logger_connector"]
            for target, wrapper in {
                f"{folder}.result:_ResultCollection.update_metrics": after(loggers.lightning_step),
                f"{folder}.result:_ResultMetric.compute": after(loggers.lightning_epoch),
                f"{folder}.logger_connector:_LoggerConnector.log_metrics": repeats,
                "trainer.trainer:Trainer._run_sanity_check": repeats,
                "loggers.tensorboard:TensorBoardLogger.log_hyperparams": repeats,
            }.items()
        },
    }


def of_pictures(pictures: SavedPictures) -> Table:
    libraries = {
        "torchvision": {
            "torchvision.utils:save_image": around(pictures.save_tensor),
            "torchvision.io.image:write_png": around(pictures.save_tensor),
            "torchvision.io.image:write_jpeg": around(pictures.save_tensor),
        },
        "matplotlib": {
            "matplotlib.backend_bases:FigureCanvasBase.print_figure": around(pictures.save_figure),
            "matplotlib.image:imsave": around(pictures.save_array),
        },
        "PIL": {"PIL.Image:Image.save": around(pictures.save_pil)},  # imageio saves with it too.
        "OpenCV": {"cv2:imwrite": around(pictures.save_opencv)},
    }
    return {
        f"pictures that {name} saves are no longer kept": rows for name, rows in libraries.items()
    }


def of_goals(declarations: Declarations) -> Table:
    plateau = f"{_SCHEDULERS}:ReduceLROnPlateau"
    libraries = {
        "the Trainer": {
            "transformers.trainer_callback:CallbackHandler.on_evaluate": (
                after(declarations.trainer_evaluated)
            )
        },
        "Lightning": {
            f"{package}.loops.fit_loop:_FitLoop.on_run_start": after(declarations.lightning_fit)
            for package in _LIGHTNING
        },
        "Keras": {_KERAS_EPOCH: after(declarations.keras_epoch)},
        "W&B": {
            "wandb.sdk.wandb_run:Run.define_metric": after(declarations.wandb_metric),
            "wandb.sdk.lib.noop_run:NoopRun.define_metric": after(declarations.wandb_metric),
        },
        "a scheduler": {
            f"{plateau}.__init__": after(declarations.made_plateau),
            f"{plateau}.step": after(declarations.plateau_step),
        },
    }
    return {
        f"the metric that {name} watches is not noted": rows for name, rows in libraries.items()
    }


def of_console(console: Console) -> Table:
    """`Console` itself shadows `write` on the objects that are stdout and stderr."""
    return {
        "metrics in logging's records are no longer captured": {
            "logging:Handler.handle": as_part_of_logging(around(console.handle))
        }
    }


def of_parsers(parsers: Parsers) -> Table:
    return {
        "the script's arguments are not captured": {
            "argparse:ArgumentParser.parse_known_args": around(parsers.argparse),
            "argparse:ArgumentParser.parse_known_intermixed_args": around(parsers.argparse),
            "click.core:Command.parse_args": around(parsers.click),
            "typer._click.core:Command.parse_args": around(parsers.click),
            "docopt:docopt": after(parsers.docopt),
        },
        "the arguments of a function that Fire calls are not captured": {
            "fire.core:_ParseKeywordArgs": after(parsers.fire_options),
            "fire.core:_ParseArgs": after(parsers.fire_call),
        },
    }


def of_configs(configs: Configs) -> Table:
    trainer = "transformers.trainer_callback:CallbackHandler"
    libraries = {
        "Hydra": {
            "hydra._internal.callbacks:Callbacks.on_job_start": after(configs.hydra_start),
            "hydra._internal.callbacks:Callbacks.on_job_end": after(configs.hydra_end),
        },
        "absl": {"absl.flags._flagvalues:FlagValues.__call__": after(configs.absl)},
        "Optuna": {
            "optuna.study.study:Study.optimize": around(configs.optuna_search),
            "optuna.study.study:Study.ask": after(configs.optuna_trial),
        },
        "W&B": {
            "wandb:init": after(configs.wandb_init),
            "wandb.sdk.wandb_config:Config.update": after(configs.wandb_update),
        },
        "the Trainer": {  # Each trial of a search has its own.
            f"{trainer}.on_init_end": after(configs.trainer),
            f"{trainer}.on_train_begin": after(configs.trainer),
        },
        # The method of that name reads its caller's frame, so it cannot be wrapped.
        "Lightning": {
            f"{package}.core.mixins.hparams_mixin:save_hyperparameters": after(configs.lightning)
            for package in _LIGHTNING
        },
    }
    return {f"the config in {name} is not recorded": rows for name, rows in libraries.items()}


def of_sources(project: "Project") -> Table:
    # An import calls this just before it reads a file. Before Python 3.11, a wrapper of the
    # reading itself would show up in the tracebacks of the script's errors.
    stats = "importlib.machinery:SourceFileLoader.path_stats"
    return {"sources that are imported are not kept": {stats: before(project.will_import)}}


def of_opened_files(hooks: Sequence[Function]) -> Table:
    def will_open(*args: Any, **kwargs: Any) -> None:
        for hook in hooks:
            hook(*args, **kwargs)

    # In Python 3.10, pathlib has its own reference to `open`.
    targets = ("io:open", "builtins:open", "io:open_code", "pathlib:Path.open")
    return {"files that the script opens are not seen": dict.fromkeys(targets, before(will_open))}


def of_own_log_file(own: OwnLogFile) -> Table:
    return {
        "the log may not make way for a file of the script's with its name": {
            "os:open": before(own.will_open_descriptor),
            "os:system": before(own.will_run),
            "subprocess:Popen._execute_child": before(own.will_spawn),
        }
    }


def of_exits(training: "Training") -> Table:
    """`exiting.watch` also sees signal handlers and `sys.exit`, with or without `explog run`."""
    return {
        "the last steps are lost at `os._exit`": {
            "os:_exit": before(lambda status=None: exits.finish_now(training, status))
        },
        # It trains on for some seconds before it acts on SIGTERM, which may be most of a run.
        "a Trainer that was preempted may read as finished": {
            "transformers.trainer_jit_checkpoint:CheckpointManager.execute_jit_checkpoint": (
                after(exits.was_preempted)
            )
        },
    }


def _unseen(*_: Any, **__: Any) -> Around:
    """Record nothing of a warm-up, or of an empty update that only makes an optimizer's state."""
    with muted:
        yield
