"""A record as a protobuf message. The message types are built at run time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from rillflow import _extras, _lazy
from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor

Values: TypeAlias = np.ndarray | list[bytes]

_KINDS = ("bytes", "float", "double", "int32", "int64")
"""The kinds of list, in the order of their field numbers."""
_DTYPES = {"float": np.float32, "double": np.float64, "int32": np.int32, "int64": np.int64}
_TEXT = (bytes, bytearray, memoryview, str)


def _protobuf(name: str) -> Any:
    try:
        return _lazy.module(f"google.protobuf.{name}")
    except ImportError as error:
        raise ImportError(f"OFRecord files need protobuf; {_extras.advice('ofrecord')}") from error


@functools.cache
def message_type() -> Any:
    """It has a pool of its own, so it cannot clash with a program's generated classes."""
    descriptors = _protobuf("descriptor_pb2")
    field = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="ofrecord.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, kind in enumerate(_KINDS, 1):
        values = file.message_type.add(name=f"{kind.title()}List")
        element = getattr(field, f"TYPE_{kind.upper()}")
        values.field.add(name="value", number=1, label=field.LABEL_REPEATED, type=element)
        feature.field.add(name=kind, number=number, type_name=values.name, oneof_index=0)
    record = file.message_type.add(name="OFRecord")
    entry = record.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=feature.name)
    record.field.add(name="feature", number=1, label=field.LABEL_REPEATED, type_name=entry.name)
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return _protobuf("message_factory").GetMessageClass(pool.FindMessageTypeByName(record.name))


class Record:
    """A parsed record, and where it came from. Raises `ValueError` if the data are no record."""

    __slots__ = ("_features", "_message", "origin")

    def __init__(self, data: bytes, origin: str) -> None:
        message = message_type()()
        try:
            message.ParseFromString(data)
        except (_protobuf("message").DecodeError, UnicodeError):
            raise ValueError("protobuf cannot parse the record") from None
        size = message.ByteSize()
        message.DiscardUnknownFields()
        if message.ByteSize() != size:  # Protobuf takes most damaged tags for a newer version's.
            raise ValueError("the record has fields that the format lacks")
        self._message, self._features, self.origin = message, message.feature, origin

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (self._message.SerializeToString(), self.origin)

    def names(self) -> list[str]:
        return sorted(self._features)

    def values(self, name: str) -> Values:
        if name not in self._features:
            raise RuntimeError(f"{self.origin} has no feature {name!r}, only {self.names()}")
        feature = self._features[name]
        if (kind := feature.WhichOneof("kind")) is None:
            return []
        values = getattr(feature, kind).value
        return list(values) if kind == "bytes" else np.array(values[:], _DTYPES[kind])

    def data(self, name: str) -> bytes:
        """The value of a feature that is one byte string."""
        values = self.values(name)
        if not isinstance(values, list) or len(values) != 1:
            held = "byte strings" if isinstance(values, list) else "numbers"
            raise RuntimeError(
                f"{name!r} must be one byte string, but is {len(values)} {held} in {self.origin}"
            )
        return values[0]


def _numbers(name: str, value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype._is_half else value).numpy()
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        array = np.asarray(None)
    dtype = array.dtype
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(
            f"feature {name!r} must be bytes, text, real numbers of up to 64 bits, or a list or"
            f" an array of one of these, not {describe(value)}"
        )
    if dtype.kind == "f":
        if isinstance(value, list | tuple) and float(array.max(initial=0)) >= 2**63:
            exact = np.asarray(value, object).ravel()  # NumPy has rounded integers that clash.
            if all(isinstance(x, int | np.integer) for x in exact):
                raise ValueError(f"feature {name!r} must fit in int64, but has {max(exact)}")
        return "double" if dtype.itemsize == 8 else "float", array.ravel().tolist()
    if dtype == np.uint64 and array.max(initial=0) >= 2**63:
        raise ValueError(f"feature {name!r} must fit in int64, but has {array.max()}")
    kind = "int32" if np.can_cast(dtype, np.int32) else "int64"
    return kind, array.astype(kind).ravel().tolist()


def serialized(features: Mapping[str, Any]) -> bytes:
    """Each value goes into the narrowest kind of list that holds all values of its dtype."""
    if not isinstance(features, Mapping):
        raise TypeError(f"a record must be a dict of features, not {describe(features)}")
    if not features:
        raise ValueError("a record must have at least one feature")
    message = message_type()()
    for name, value in features.items():
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be a string, not {describe(name)}")
        items = value if isinstance(value, list | tuple) else [value]
        if items and all(isinstance(x, _TEXT) for x in items):
            kind, values = "bytes", [x.encode() if isinstance(x, str) else bytes(x) for x in items]
        else:
            kind, values = _numbers(name, value)
        target = getattr(message.feature[name], kind)
        target.SetInParent()
        target.value.extend(values)
    return message.SerializeToString(deterministic=True)
