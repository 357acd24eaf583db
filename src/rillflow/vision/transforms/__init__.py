"""Steps from a picture to a network's input, with torchvision's and timm's names and results.

Most take a Pillow picture or a tensor of (..., channels, height, width). The random ones draw from
the generator that `rillflow.manual_seed` seeds.
"""

from rillflow.vision.transforms import functional
from rillflow.vision.transforms._augment import *
from rillflow.vision.transforms._fixed import *
from rillflow.vision.transforms._geometry import InterpolationMode
from rillflow.vision.transforms._mixing import *
from rillflow.vision.transforms._random_apply import *
from rillflow.vision.transforms._random_geometry import *
from rillflow.vision.transforms._recipes import *
