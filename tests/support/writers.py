"""Writers of the formats that Sparseloom parses itself. They share no code with it."""

import json
import struct
from functools import cache

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto


@cache
def example_class(packed=True):
    """`tf.train.Example`, with its map spelled out as pairs so that they keep their order."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto2")
    many, one = Field.LABEL_REPEATED, Field.LABEL_OPTIONAL
    messages = {
        "Bytes": [("value", many, Field.TYPE_BYTES)],
        "Floats": [("value", many, Field.TYPE_FLOAT)],
        "Ints": [("value", many, Field.TYPE_INT64)],
        "Feature": [("bytes", one, "Bytes"), ("floats", one, "Floats"), ("ints", one, "Ints")],
        "Pair": [("key", one, Field.TYPE_STRING), ("value", one, "Feature")],
        "Features": [("feature", many, "Pair")],
        "Example": [("features", one, "Features")],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (title, label, kind) in enumerate(fields, 1):
            typed = {"type": Field.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            field = message.field.add(name=title, number=number, label=label, **typed)
            if name in ("Floats", "Ints"):
                field.options.packed = packed
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def example(row, packed=True):
    """None leaves a feature out."""
    message = example_class(packed)()
    for name, cell in row.items():
        if cell is not None:
            feature = message.features.feature.add(key=name).value
            for value in cell if isinstance(cell, list) else [cell]:
                if isinstance(value, int):
                    feature.ints.value.append((value + 2**63) % 2**64 - 2**63)
                elif isinstance(value, float):
                    feature.floats.value.append(value)
                else:
                    feature.bytes.value.append(value.encode() if isinstance(value, str) else value)
    return message.SerializeToString()


@cache
def _remainder(byte):
    for _ in range(8):
        byte = byte >> 1 ^ (0x82F63B78 if byte & 1 else 0)
    return byte


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _remainder((crc ^ byte) & 0xFF) ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def checked(data):
    crc = crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(message):
    return checked(struct.pack("<Q", len(message))) + checked(message)


def tfrecord(rows, packed=True):
    return b"".join(record(example(row, packed)) for row in rows)


def json_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows).encode()
