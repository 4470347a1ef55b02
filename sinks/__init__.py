"""The built-in sinks. Each imports its back end only when it is used."""

from explog.sinks.mlflow import MlflowSink
from explog.sinks.stdout import StdoutSink
from explog.sinks.tensorboard import TensorBoardSink
from explog.sinks.wandb import WandbSink

__all__ = ["MlflowSink", "StdoutSink", "TensorBoardSink", "WandbSink"]
