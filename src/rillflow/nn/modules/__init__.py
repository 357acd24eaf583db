"""The layers. The files have the names that libraries import PyTorch's by."""

from typing import TYPE_CHECKING

from rillflow import _lazy
from rillflow.nn.modules.activation import *
from rillflow.nn.modules.adaptive import *
from rillflow.nn.modules.batchnorm import *
from rillflow.nn.modules.container import *
from rillflow.nn.modules.conv import *
from rillflow.nn.modules.distance import *
from rillflow.nn.modules.dropout import *
from rillflow.nn.modules.flatten import *
from rillflow.nn.modules.fold import *
from rillflow.nn.modules.fused_mlp import *
from rillflow.nn.modules.instancenorm import *
from rillflow.nn.modules.lazy import *
from rillflow.nn.modules.linear import *
from rillflow.nn.modules.linear_cross_entropy_options import *
from rillflow.nn.modules.loss import *
from rillflow.nn.modules.module import *
from rillflow.nn.modules.multihead import *
from rillflow.nn.modules.normalization import *
from rillflow.nn.modules.padding import *
from rillflow.nn.modules.pixelshuffle import *
from rillflow.nn.modules.pooling import *
from rillflow.nn.modules.quantization import *
from rillflow.nn.modules.rnn import *
from rillflow.nn.modules.sparse import *
from rillflow.nn.modules.transformer import *
from rillflow.nn.modules.upsampling import *

if not TYPE_CHECKING:  # The classes only, or a star import would take the files' names along.
    __all__ = [name for name, value in globals().items() if isinstance(value, type)]

__getattr__ = _lazy.submodules(__name__)
