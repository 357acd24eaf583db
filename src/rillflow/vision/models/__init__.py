"""Image models, with torchvision's names for their parameters."""

from rillflow.vision.models import detection, feature_extraction, segmentation
from rillflow.vision.models._alexnet import *
from rillflow.vision.models._builders import *
from rillflow.vision.models.convnext import *
from rillflow.vision.models.densenet import *
from rillflow.vision.models.efficientnet import *
from rillflow.vision.models.mobilenetv2 import *
from rillflow.vision.models.mobilenetv3 import *
from rillflow.vision.models.regnet import *
from rillflow.vision.models.resnet import *
from rillflow.vision.models.shufflenetv2 import *
from rillflow.vision.models.squeezenet import *
from rillflow.vision.models.swin_transformer import *
from rillflow.vision.models.vgg import *
from rillflow.vision.models.vision_transformer import *
