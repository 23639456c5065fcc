"""Parses a model without its weights. Protobuf would copy them, and stops at 2 GiB."""

from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

# The `location` of a tensor that was left in the model's own bytes.
IN_PLACE = ""

_SMALLEST_LEFT_IN_PLACE = 1 << 14
_DEEPEST_MESSAGE = 100  # protobuf's own limit
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


def parse_model(data: memoryview) -> onnx.ModelProto:
    """Each large tensor becomes external data, at its own offset in `data`."""
    model = onnx.ModelProto()
    model.ParseFromString(_without_weights(data, 0, len(data), model.DESCRIPTOR, 0))
    return model


def _without_weights(data: memoryview, start: int, end: int, message: Any, depth: int) -> bytes:
    if depth > _DEEPEST_MESSAGE:
        raise DecodeError("its graphs are nested too deeply")
    pieces: list[bytes | memoryview] = []
    for number, head, body, tail in _large_fields(data, start, end):
        field = message.fields_by_number.get(number)
        if field is not None and field.message_type is not None:
            inner = _without_weights(data, body, tail, field.message_type, depth + 1)
            pieces += data[start:head], _varint_bytes(number << 3 | _SIZED), _varint_bytes(len(inner)), inner
        elif message is onnx.TensorProto.DESCRIPTOR and number == onnx.TensorProto.RAW_DATA_FIELD_NUMBER:
            pieces += data[start:head], _reference(body, tail - body)  # protobuf merges fields that follow each other
        else:
            continue
        start = tail
    return b"".join([*pieces, data[start:end]])


def _reference(offset: int, length: int) -> bytes:
    entries = {"location": IN_PLACE, "offset": str(offset), "length": str(length)}
    tensor = onnx.TensorProto(
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=key, value=value) for key, value in entries.items()],
    )
    return bytes(tensor.SerializeToString())


def _large_fields(data: memoryview, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """For each: its number, where it starts, where its contents start, and where it ends."""
    while end - position > _SMALLEST_LEFT_IN_PLACE:
        head = position
        tag, position = _varint(data, position)
        kind = tag & 7
        if tag < 8 or kind not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise DecodeError("it is not in protobuf's format")
        if kind in (_FIXED64, _FIXED32):
            position += 8 if kind == _FIXED64 else 4
            continue
        length, position = _varint(data, position)
        if kind == _SIZED:
            if length > end - position:
                raise DecodeError("it is cut short, or is not in protobuf's format")
            if length >= _SMALLEST_LEFT_IN_PLACE:
                yield tag >> 3, head, position, position + length
            position += length


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, position = data[position], position + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise DecodeError("it is not in protobuf's format")


def _varint_bytes(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint_bytes(number >> 7)
