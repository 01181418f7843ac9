"""Arithmetic, a gather and a prefix sum in Dr.Jit. It leaves `result`, and 32 MiB of live arrays."""

import hashlib

import drjit
from drjit.cuda import Float, UInt32

COUNT = 1 << 22

values = drjit.linspace(Float, 0, 1, COUNT)
for turn in range(8):
    places = (drjit.arange(UInt32, COUNT) * 7919 + turn) % COUNT
    drjit.eval(values)
    values = drjit.sin(3 * values + drjit.gather(Float, values, places))
sums = drjit.prefix_sum(UInt32(100 * drjit.abs(values)))  # of integers, so their order changes nothing
result = {
    "values": hashlib.sha256(values.numpy().tobytes()).hexdigest(),
    "total": int(sums.numpy()[-1]),
}
