"""Image classifiers, with torchvision's names for their parameters."""

from rillflow.vision.models._builders import *
from rillflow.vision.models.mobilenetv2 import *
from rillflow.vision.models.resnet import *
from rillflow.vision.models.swin_transformer import *
from rillflow.vision.models.vision_transformer import *
