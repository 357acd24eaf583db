from tests.table import tested_apart

tested_apart(
    "is_storage frombuffer from_file asarray Tensor.untyped_storage Tensor.storage Tensor.set_"
    " Tensor.is_set_to Tensor.share_memory_ Tensor.is_shared BoolStorage ByteStorage CharStorage"
    " ShortStorage IntStorage LongStorage HalfStorage BFloat16Storage FloatStorage DoubleStorage"
    " ComplexFloatStorage ComplexDoubleStorage",
    "tensor/test_storage.py",
)
