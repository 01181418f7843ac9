"""What the pager evicts, fetches ahead and leaves where it lies, by the bytes that cross the bus."""

import os
import random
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


@pytest.mark.parametrize(("passes", "notices"), [(4000, 1), (1, 0)])
def test_a_program_that_mostly_pages_is_told_once_what_would_end_it(pool, passes, notices):
    stream = Stream()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = blocks(pool, stream, 96)
        for _ in range(4):
            simulator.touch(1, stream.ptr, [(buffer.ptr, SIZE) for buffer in weights], passes)
        vrampool.stats()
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
