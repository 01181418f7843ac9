"""Eight processes on a card that holds three, killed and stopped at random. Prints its findings as JSON.

python tests/neighbours/crowd.py SECONDS
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time

PROCESSES, MIB = 8, 1 << 20


def live(seed, is_over, rounds, wakes):
    import vrampool

    vrampool.install(sleep_when_idle=0.02)
    rng, pool, kept = random.Random(seed), vrampool.pool(), []
    while not is_over.value:
        was_asleep = vrampool.stats().asleep > 0
        try:
            content = rng.randbytes(4099) * rng.randrange(500, 3000)
            buffer = pool.allocate(len(content))
            buffer.write(content)
            kept = [*kept[-2:], (buffer, content)]
            if any(buffer.read() != content for buffer, content in kept):
                sys.exit(f"process {seed} has a wrong byte")
            rounds.value += 1
            wakes.value += was_asleep
        except vrampool.OutOfMemoryError:
            pass  # all the others were busy
        time.sleep(rng.uniform(0, 0.3))


def main(seconds):
    # With no locks, which a process that is killed could leave taken.
    is_over, rounds, wakes = (multiprocessing.RawValue("q") for _ in range(3))
    rng, kills = random.Random(0), 0

    def start():
        process = multiprocessing.get_context("fork").Process(
            target=live, args=(rng.getrandbits(32), is_over, rounds, wakes), daemon=True
        )
        process.start()
        return process

    crowd, ended = [start() for _ in range(PROCESSES)], []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or kills < 3 or wakes.value < 3:
        time.sleep(rng.uniform(0, 0.8))
        victim = crowd.pop(rng.randrange(PROCESSES))
        if rng.random() < 0.2:
            os.kill(victim.pid, signal.SIGSTOP)
            time.sleep(rng.uniform(0, 1))
        victim.kill()
        victim.join()
        ended.append(victim.exitcode)
        crowd.append(start())
        kills += 1
    is_over.value = True
    for process in crowd:
        process.join(60)
    failures = [code for code in ended if code != -signal.SIGKILL]
    failures += [process.exitcode for process in crowd if process.exitcode != 0]
    print(json.dumps({"rounds": rounds.value, "wakes": wakes.value, "kills": kills, "failures": failures}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            VRAMPOOL_BACKEND="simulated",
            VRAMPOOL_NEIGHBOURS=folder,
            VRAMPOOL_SIMULATED_CARDS=f"{folder}/card",
            VRAMPOOL_SIMULATED_MEMORY="100MiB",
        )
        import vrampool  # noqa: F401  once, for all the forks

        main(float(sys.argv[1]))
