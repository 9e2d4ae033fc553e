"""The most memory that a request takes from its parsing to its end, told from its bytes before they are parsed."""

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from cleave.errors import InvalidRequest
from cleave.protocol import limits

# A text is held as a string, in the typed request, in the message to the preprocessor, and twice on its way there.
_COPIES = 5
_WIDE_COPIES = 10  # one emoji makes Python take four bytes for each character, and keep the UTF-8 too
# Bytes for a value, a string's end, a key, an array, and an object with its model.
_MARKS = {b",": 72, b'"': 16, b":": 128, b"[": 128, b"{": 640}
_UNMARKED = bytes(set(range(256)) - set(b"".join(_MARKS)))

_FIELDS = 500_000  # more than a request within the other limits has, since token ids are packed
_FIELD_BYTES = 256
_PACKED_COPIES = 24  # one byte may be a number of four, in an array that doubles
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def weigh_json(body: bytearray) -> int:
    """Marks inside strings count too, which errs on the safe side."""
    marks = body.translate(None, _UNMARKED)
    copies = _COPIES if body.isascii() and not (b"\\" in body and b"\\u" in body) else _WIDE_COPIES
    return copies * len(body) + sum(cost * marks.count(mark) for mark, cost in _MARKS.items())


def weigh_message(data: bytes, kind: Descriptor) -> int:
    """Walks protobuf's wire format, where two bytes can stand for a whole message."""
    at = fields = packed = 0
    within: list[tuple[Descriptor, int]] = [(kind, len(data))]  # the open messages, and where each ends

    def varint() -> int:
        nonlocal at
        if at < len(data) and (value := data[at]) < 128:
            at += 1
            return value
        value = 0
        for count, byte in enumerate(data[at : at + 10]):
            value |= (byte & 127) << 7 * count
            if byte < 128:
                at += count + 1
                return value
        raise malformed(kind)

    while at < len(data):
        while at >= within[-1][1]:
            within.pop()
        if (fields := fields + 1) > _FIELDS:
            raise limits.exceeded("", _FIELDS, "protobuf fields")
        number, wire_type = divmod(varint(), 8)
        if wire_type == _VARINT:
            varint()
        elif wire_type == _DELIMITED:
            size = varint()
            field = within[-1][0].fields_by_number.get(number) if number < 2**29 else None
            if field is not None and field.message_type is not None:
                within.append((field.message_type, at + size))
                continue
            packed += size if field is not None and field.type != FieldDescriptor.TYPE_STRING else 0
            at += size
        else:
            at += {_FIXED64: 8, _FIXED32: 4}.get(wire_type, 0)
    return _COPIES * len(data) + _FIELD_BYTES * fields + _PACKED_COPIES * packed


def malformed(kind: Descriptor) -> InvalidRequest:
    return InvalidRequest(f"The message is not a valid {kind.full_name}.")
