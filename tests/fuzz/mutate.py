"""Random changes to bytes and to JSON values, drawn from a `random.Random`."""

import copy

EDGES = [0, 1, -1, 2, 3, 127, 128, 255, 65_536, 2**31 - 1, 2**31, 2**32, 2**59, 2**63 - 1, -(2**63)]
JUNK = [
    *EDGES,
    *(None, True, False, 0.5, 2**64, 10**400, 1e300, float("nan"), float("inf")),
    *("", "x", "3", "../x", "/x", "a\0b", "\ud800", "x" * 5000),
    *([], [[]], [None], ["x"], [1, 2], {}, {"": {}}, {"x": 1}),
]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 40])
        match rng.randrange(7):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at : at + size] = rng.randbytes(size)
            case 3:
                data[at : at + size] = rng.choice([b"\0", b"\xff", b"\x80", b"9"]) * size
            case 4:
                del data[at : at + rng.choice([size, len(data)])]
            case 5:
                start = rng.randrange(len(data) + 1)
                data[at:at] = data[start : start + size]
            case _:
                edge = (rng.choice(EDGES) % 2**64).to_bytes(8, "little")[:size]
                data[at : at + len(edge)] = edge
    return bytes(data)


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def mutate_json(rng, value):
    """A copy with one entry removed, repeated, shifted or replaced."""
    root = [copy.deepcopy(value)]
    holder, key = rng.choice(list(_places(root)))
    old, choice = holder[key], rng.randrange(6)
    if choice == 0 and holder is not root:
        del holder[key]
    elif choice == 1 and isinstance(holder, list):
        holder.insert(key, old)
    elif choice < 4 and type(old) is int:
        holder[key] = old + rng.choice([-2, -1, 1, 2])
    elif choice < 4 and isinstance(old, str):
        holder[key] = mutate_bytes(rng, old.encode(errors="replace")).decode("latin-1")
    else:
        holder[key] = copy.deepcopy(rng.choice(JUNK))
    return root[0]
