"""Damage for the fuzzers: to bytes, and to one value of a MessagePack document."""

import msgpack

NUMBERS = [-(2**63), -1, 0, 1, 2, 7, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64 - 1]
WORDS = ["", "float16", "bfloat16", "float32", "float64", "int8", "bool", "..", "/", "\0", "a\nb"]
OTHERS = [None, True, 0.5, float("nan"), float("inf"), b"", b"\xff", [], [[]], {}, {0: 0}]
ARRAYS = [msgpack.ExtType(1, data) for data in (b"\1", b"\1\0", b"\1\1\2\3", b"\10" + b"\xff" * 8)]
SPLINTERS = [*(bytes([byte]) for byte in b"\0\xff\x7f\r\n\t\"',; 0"), b"\xff" * 4, b"\xef\xbb\xbf", "²".encode()]


def damaged_bytes(data, random):
    start = random.randint(0, min(len(data), random.choice([24, len(data)])))
    stop = min(len(data), start + random.choice([0, 1, 1, 4, 40, len(data)]))
    old = data[start:stop]
    return data[:start] + random.choice([b"", old * 2, random.randbytes(len(old)), *SPLINTERS]) + data[stop:]


def damaged_document(data, random):
    """Still MessagePack, so that the damage reaches the code behind the decoder."""
    try:
        return msgpack.packb(_damaged(msgpack.unpackb(data, strict_map_key=False), random))
    except (ValueError, TypeError, OverflowError, RecursionError):
        return damaged_bytes(data, random)


def _damaged(value, random):
    if isinstance(value, list | dict) and value and random.random() < 0.92:
        place = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if (dice := random.random()) < 0.88:
            value[place] = _damaged(value[place], random)
        elif dice < 0.93:
            del value[place]
        elif isinstance(value, dict):
            value[random.choice([*NUMBERS, *WORDS])] = value[place]
        else:
            value.append(value[place])
        return value
    if random.random() < 0.7:
        match value:
            case int():
                return random.choice([value - 1, value + 1, value * 2, *NUMBERS])
            case str():
                return random.choice(WORDS)
            case bytes():
                return damaged_bytes(value, random)
            case msgpack.ExtType():
                return msgpack.ExtType(value.code, damaged_bytes(value.data, random))
            case []:
                return [random.choice(NUMBERS)]
    return random.choice([*NUMBERS, *WORDS, *OTHERS, *ARRAYS])
