"""Embedding tables that are keyed by any integers, sharded over ranks, and may outgrow memory."""

from rillflow.one_embedding._initializers import (
    make_column_options,
    make_constant_initializer,
    make_normal_initializer,
    make_table,
    make_table_options,
    make_trunc_normal_initializer,
    make_uniform_initializer,
)
from rillflow.one_embedding._modules import (
    Embedding,
    MultiTableEmbedding,
    MultiTableMultiColumnEmbedding,
)
from rillflow.one_embedding._optimizers import Ftrl, Optimizer, SmartDecayAdam
from rillflow.one_embedding._options import (
    make_cached_host_mem_store_options,
    make_cached_ssd_store_options,
    make_device_mem_store_options,
)
from rillflow.one_embedding._persistent import (
    make_persistent_table_reader,
    make_persistent_table_writer,
)

__all__ = [
    "Embedding", "Ftrl", "MultiTableEmbedding", "MultiTableMultiColumnEmbedding", "Optimizer",
    "SmartDecayAdam", "make_cached_host_mem_store_options", "make_cached_ssd_store_options",
    "make_column_options", "make_constant_initializer", "make_device_mem_store_options",
    "make_normal_initializer", "make_persistent_table_reader", "make_persistent_table_writer",
    "make_table", "make_table_options", "make_trunc_normal_initializer",
    "make_uniform_initializer",
]  # fmt: skip
