from tests.table.rows import tested_apart

tested_apart(
    "nn.OFRecordReader nn.OFRecordRawDecoder nn.OFRecordBytesDecoder nn.OFRecordImageDecoder"
    " nn.OFRecordImageDecoderRandomCrop nn.OFRecordImageGpuDecoderRandomCropResize",
    "ofrecord/test_reader.py",
)
tested_apart("nn.CoinFlip nn.CropMirrorNormalize", "ofrecord/test_images.py")
tested_apart("nn.COCOReader", "ofrecord/test_coco.py")
