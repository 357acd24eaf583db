"""Object detection."""

from rillflow.vision.models.detection.faster_rcnn import *
