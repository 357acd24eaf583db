"""Datasets of pictures."""

from rillflow.vision.datasets.cifar import *
from rillflow.vision.datasets.fakedata import *
from rillflow.vision.datasets.folder import *
from rillflow.vision.datasets.mnist import *
from rillflow.vision.datasets.vision import *
