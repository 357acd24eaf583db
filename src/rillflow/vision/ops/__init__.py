"""Operators and layers for boxes and regions, under torchvision's names."""

from rillflow.nn.functional import deform_conv2d
from rillflow.vision.ops._losses import *
from rillflow.vision.ops._regions import *
from rillflow.vision.ops.boxes import *
from rillflow.vision.ops.misc import *
