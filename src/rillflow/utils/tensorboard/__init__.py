"""Logs that TensorBoard shows. They need the `tensorboard` extra."""

from rillflow.utils.tensorboard import summary
from rillflow.utils.tensorboard.writer import FileWriter, SummaryWriter

__all__ = ["FileWriter", "SummaryWriter", "summary"]
