"""OneFlow's readers and decoders of data. `docs/guides/ofrecord.md` is the guide."""

from rillflow import _lazy

# They use files and pictures, which lie above `nn`, so `ofrecord` defines them.
_HOMES = {
    "COCOReader": "_coco",
    "CoinFlip": "_images",
    "CropMirrorNormalize": "_images",
    "OFRecordBytesDecoder": "_decoders",
    "OFRecordImageDecoder": "_decoders",
    "OFRecordImageDecoderRandomCrop": "_decoders",
    "OFRecordImageGpuDecoderRandomCropResize": "_decoders",
    "OFRecordRawDecoder": "_decoders",
    "OFRecordReader": "_reader",
    "OfrecordRawDecoder": "_decoders",
    "OfrecordReader": "_reader",
}
__all__ = list(_HOMES)
__getattr__ = _lazy.names(__name__, **{k: f"rillflow.ofrecord.{v}" for k, v in _HOMES.items()})
