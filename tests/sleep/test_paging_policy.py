"""What the pager evicts, fetches ahead and leaves where it lies, by the bytes that cross the bus."""

import os
import random
import time
import warnings

import pytest
from support import GIB, MIB, Stream, simulator

import vrampool
from benchmarks.launches import best, replay, sequence

pytestmark = [pytest.mark.new_process, pytest.mark.filterwarnings("ignore:vrampool")]
SIZE, FITTING = 8 * MIB, 64


@pytest.fixture
def pool(pool):
    pool.limit, pool.overflow = FITTING * SIZE, 4 * FITTING * SIZE
    return pool


def blocks(pool, stream, count):
    buffers = []
    for _ in range(count):
        buffers.append(pool.allocate(SIZE, stream))
        go_through(stream, buffers[-1:], kernel=9)
    return buffers


def go_through(stream, buffers, passes=50, kernel=1):
    """Returns how many blocks came to the card, and in how many moves."""
    marks = [vrampool.stats().paged_in]
    for buffer in buffers:
        simulator.touch(kernel, stream.ptr, [(buffer.ptr, SIZE)], passes)
        marks.append(vrampool.stats().paged_in)
    return (marks[-1] - marks[0]) // SIZE, len(set(marks)) - 1


def test_a_kernel_that_reads_each_byte_once_works_over_the_bus(pool):
    stream = Stream()
    weights = blocks(pool, stream, 96)
    for _ in range(3):
        go_through(stream, weights, passes=1)
    before = vrampool.stats()
    assert go_through(stream, weights, passes=1) == (0, 0)
    assert vrampool.stats().paging_seconds - before.paging_seconds == pytest.approx(
        before.overflow / 50e9, rel=0.1
    )


def test_such_blocks_come_back_once_there_is_lasting_room(pool):
    stream = Stream()
    weights = blocks(pool, stream, 96)
    for _ in range(4):
        go_through(stream, weights, passes=1)
    del weights[::2]
    for _ in range(3):
        go_through(stream, weights, passes=1)
    assert vrampool.free_unused().overflow == 0


def test_an_optimizers_state_stays_out_of_the_room_that_activations_will_need(pool):
    stream = Stream()
    state = blocks(pool, stream, 32)

    def step():
        go_through(stream, blocks(pool, stream, 60)[::-1], kernel=2)
        return go_through(stream, state, passes=1)[0]

    assert max([step() for _ in range(6)][3:]) <= 4


def test_such_blocks_take_the_place_of_a_model_that_has_gone_idle(pool):
    stream = Stream()
    one, other = blocks(pool, stream, 48), blocks(pool, stream, 48)
    for model in (one, other, one):
        for _ in range(6):
            go_through(stream, model, passes=1)
        before = simulator.report().bus_bytes
        go_through(stream, model, passes=1)
        assert simulator.report().bus_bytes == before


def test_a_kernel_that_runs_for_long_is_never_tried_over_the_bus(pool):
    stream = Stream()
    weights = blocks(pool, stream, 96)
    for _ in range(4):
        go_through(stream, weights, passes=1000)
    stats = vrampool.stats()
    assert simulator.report().bus_bytes == stats.paged_in + stats.paged_out


def test_a_kernel_that_begins_to_read_again_has_its_blocks_fetched_again(pool):
    stream = Stream()
    weights = blocks(pool, stream, 96)
    for _ in range(4):
        go_through(stream, weights, passes=1)
    assert go_through(stream, weights, passes=50)[0] >= 28


def test_one_spoilt_timing_changes_nothing(pool):
    stream = Stream()
    weights = blocks(pool, stream, 96)
    for _ in range(4):
        go_through(stream, weights, passes=1)
    over_the_bus = []
    for weight in weights:
        before = simulator.report().bus_bytes
        go_through(stream, [weight], passes=1)
        over_the_bus += [weight] * (simulator.report().bus_bytes > before)
    moves = [go_through(stream, [one], passes=500 if one is over_the_bus[3] else 1)[1] for one in weights]
    assert not any(moves)


@pytest.mark.parametrize("is_first_round", [True, False])
def test_a_loop_is_fetched_ahead_and_moves_little_more_than_does_not_fit(pool, is_first_round):
    stream = Stream()
    weights = blocks(pool, stream, 96)
    rounds = [go_through(stream, weights) for _ in range(4)]
    fetched, moves = rounds[0 if is_first_round else -1]
    assert 32 <= fetched <= (48 if is_first_round else 38)
    assert moves <= fetched / 2


def test_a_backward_pass_is_fetched_ahead(pool):
    stream = Stream()
    activations, fetched, moves = blocks(pool, stream, 128), 0, 0
    while activations:
        more, again = go_through(stream, [activations.pop()], kernel=2)
        fetched, moves = fetched + more, moves + again
    assert 64 <= fetched <= 68
    assert moves <= fetched / 2


def test_little_is_fetched_ahead_in_vain_for_blocks_in_no_order(pool):
    stream, chance = Stream(), random.Random(0)
    fetched, moves = go_through(stream, chance.choices(blocks(pool, stream, 96), k=1000))
    assert moves <= 420
    assert fetched <= 1.15 * moves


def test_a_model_leaves_when_its_turn_is_over(pool):
    stream = Stream()
    models = [blocks(pool, stream, 48) for _ in range(2)]
    turns = [go_through(stream, 8 * model)[0] for _ in range(3) for model in models]
    assert max(turns[2:]) <= 1.35 * 32


def test_a_block_that_is_larger_than_the_card_comes_back_as_far_as_it_fits(pool):
    stream, table = Stream(), pool.allocate((FITTING + 4) * SIZE)

    def bus_bytes_of_a_pass(kernel):
        before = simulator.report().bus_bytes
        simulator.touch(kernel, stream.ptr, [(table.ptr, table.nbytes)], 1)
        return simulator.report().bus_bytes - before

    for kernel in (1, 2, 1, 2):
        bus_bytes_of_a_pass(kernel)
    blocks(pool, stream, 56)
    assert max([bus_bytes_of_a_pass(kernel) for kernel in 4 * (1, 2)][4:]) <= 8 * SIZE


def test_small_blocks_make_way_and_come_back_too(pool):
    stream = Stream()
    cold, hot = ([pool.allocate(MIB // 2, stream) for _ in range(768)] for _ in range(2))
    for buffers in (cold, hot, hot, cold, cold, cold):
        before = simulator.report().bus_bytes
        for buffer in buffers:
            simulator.touch(1, stream.ptr, [(buffer.ptr, buffer.nbytes)], 50)
    assert simulator.report().bus_bytes == before


@pytest.mark.parametrize("overflow", [16 * MIB, 64 * MIB])
def test_a_little_overflow_does_not_cost_a_program_its_fit(pool, overflow):
    recorded, stream, live = sequence.read("lora_checkpointed"), Stream(), {}
    pool.limit, pool.overflow = int(1.01 * recorded.peak), overflow
    for action, numbers, *_ in recorded.steps:
        if action == "allocate":
            live[numbers[0]] = pool.allocate(recorded.sizes[numbers[0]], stream)
        elif action == "free":
            del live[numbers[0]]
    assert vrampool.stats().paged_out == 0


def test_a_long_kernels_own_work_is_not_paging_time(pool):
    stream = Stream()
    weights, paging_before = blocks(pool, stream, FITTING + 1), vrampool.stats().paging_seconds
    before = simulator.report()
    simulator.touch(1, stream.ptr, [(buffer.ptr, SIZE) for buffer in weights], 10_000)
    on_the_bus = (simulator.report().bus_bytes - before.bus_bytes) / 50e9
    go_through(stream, weights[-1:], passes=0)  # which takes the timing in
    assert on_the_bus / 4 < vrampool.stats().paging_seconds - paging_before < on_the_bus


@pytest.mark.parametrize(("pause", "notices"), [(0, 1), (6.5, 0)])
def test_a_program_that_mostly_pages_is_told_once_what_would_end_it(pool, pause, notices):
    stream = Stream()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = blocks(pool, stream, 96)
        time.sleep(pause)
        for _ in range(100 if pause else 300):  # of 43 ms each
            simulator.touch(1, stream.ptr, [(buffer.ptr, SIZE) for buffer in weights], 8)
    told = [str(one.message) for one in caught if "most of its time" in str(one.message)]
    assert len(told) == notices
    assert all("256.00 MiB more on the card would end that" in text for text in told)


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") < 14 * GIB, reason="a small host")
@pytest.mark.new_process(VRAMPOOL_PINNED_LIMIT="1TiB")
@pytest.mark.parametrize(("name", "most"), [("finetune", 0.4), ("prefill", 1.25), ("two_models", 1.25)])
def test_recorded_programs_move_little_more_than_the_best_schedule(name, most):
    recorded = sequence.read(name)
    cap = int(recorded.peak / 1.5)
    last = replay.costs_by_round(recorded, cap)[-1]
    assert 0 < last.paged_in <= most * best.bytes_in_by_round(recorded, cap)[-1]
    assert last.host_pages_made <= last.paged_out / 4
