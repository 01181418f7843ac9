"""Compares the size parser with exact arithmetic: python tests/fuzz/size_parser.py SECONDS [SEED]"""

import math
import random
import re
import sys
from fractions import Fraction

from campaign import run_for

import vrampool
from vrampool import _core
from vrampool._base.arguments import to_bytes

LARGEST = 2**63 - 1
UNITS = {"": 1, "b": 1}
for power, prefix in enumerate("kmgt", 1):
    UNITS |= {prefix: 1024**power, f"{prefix}ib": 1024**power, f"{prefix}b": 1000**power}
SIZE = re.compile(r"([0-9]*)(?:\.([0-9]*))?[ \t\r\n]*(.*)", re.DOTALL)
# Among them are characters that Python's int(), lower() or strip() take for ASCII ones.
STRAYS = "0123456789..,,_-+eExXkKmMgGtTpPiIbB%'  \t\r\n\0\v\x1b\x7f\xa0\xb2\u0663\u212a\u0130\uff11\ud800"


def expected(value, whole):
    """The bytes, or words that the error must have."""
    if not isinstance(value, str):
        if type(value) is not int:
            return "must be an integer"
        return "negative" if value < 0 else "larger than any address space" if value > LARGEST else value
    text = value.strip(" \t\r\n")
    integer, decimals, unit = SIZE.fullmatch(text).groups("")
    if not integer + decimals:
        return "it is negative" if text.startswith("-") else "write a number"
    number = Fraction(int(integer + decimals), 10 ** len(decimals))
    if unit == "%":
        if whole is None:
            return "a percentage has no meaning"
        return "over 100%" if number > 100 else math.floor(number * whole / 100)
    if not unit.isascii() or unit.lower() not in UNITS:
        return "the units are"
    if decimals and UNITS[unit.lower()] == 1:
        return "a fraction needs a unit"
    size = math.floor(number * UNITS[unit.lower()])
    return "larger than any address space" if size > LARGEST else size


def make_number(rng, unit):
    def digits():
        alphabet = rng.choice(["0123456789", "0123456789", "0", "9", "09"])
        return "".join(rng.choices(alphabet, k=rng.choice([0, 1, 1, 2, 3, rng.randrange(45), 200])))

    shape = rng.randrange(5)
    if shape == 0:
        return digits()
    if shape == 1:
        return f"{digits()}.{digits()}"
    if shape == 2:
        return str(rng.random() * 10 ** rng.randrange(-5, 6))
    # Just either side of a whole number of bytes, often where 64 or 128 bits run out.
    edge = rng.choice([2**63, 2**64, 2**128, 100, rng.getrandbits(rng.randrange(1, 66))])
    precision = rng.choice([0, rng.randrange(50)])
    scaled = max(edge * 10**precision // UNITS.get(unit, 1) + rng.randint(-1, 1), 0)
    integer, decimals = divmod(scaled, 10**precision)
    return f"{integer}.{decimals:0{precision}}" if precision else str(integer)


def make_value(rng):
    shape = rng.random()
    if shape < 0.03:
        integer = rng.choice([1, -1]) * 2 ** rng.choice([0, 31, 63, 64, 100, 20_000]) + rng.randint(-2, 2)
        return rng.choice([integer, integer, [integer], rng.random(), True, None, b"1", Fraction(4)])
    if shape < 0.08:
        return rng.randbytes(rng.randrange(60)).decode(errors="surrogateescape")
    unit = rng.choice([*UNITS, "%", "%", "%"])
    spelt = "".join(rng.choice([letter, letter.upper()]) for letter in unit)
    before, between, after = rng.choices(["", "", "", " ", "\t ", "\r\n"], k=3)
    characters = list(before + make_number(rng, unit) + between + spelt + after)
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randint(0, len(characters))
        characters[at : at + rng.randrange(2)] = rng.choices(STRAYS, k=rng.randrange(3))
    return "".join(characters)


def check(value, whole):
    wanted = expected(value, whole)
    try:
        outcome = to_bytes(value, whole)
    except vrampool.Error as error:
        outcome = str(error)
    if isinstance(wanted, str):
        assert wanted in str(outcome), (value, whole, wanted, outcome)
        assert outcome.isprintable(), outcome
        assert len(outcome) < 200, outcome
        return wanted
    assert outcome == wanted, (value, whole, wanted, outcome)
    # install() hands a limit on as text, and messages show sizes that people paste back.
    assert to_bytes(str(outcome)) == outcome
    if outcome < 2**49:
        assert abs(to_bytes(_core.format_size(outcome)) - outcome) <= outcome / 200 + 1
    return "accepted"


def outcomes(seed):
    """Checks one case for each outcome that is asked for."""
    rng = random.Random(seed)
    while True:
        whole = rng.choice([None, 0, 80 << 30, LARGEST, rng.getrandbits(rng.randrange(1, 64))])
        yield check(make_value(rng), whole)


if __name__ == "__main__":
    run_for(outcomes, *map(int, sys.argv[1:]))
