"""What libraries see of a limit, and how they fare when the pool has the whole card."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.launching import PROGRAMS, VRAMPOOL_RUN, answer_of, launch, needs, run

pytestmark = needs("torch")


@needs("accelerate")
def test_accelerate_offloads_under_a_limit_and_runs_out_without_the_watch(tmp_path_factory):
    command = *VRAMPOOL_RUN, "--limit", "1GiB", PROGRAMS / "offloaded_model.py"
    one, other = (tmp_path_factory.mktemp("model") for _ in range(2))
    with ThreadPoolExecutor() as threads:
        unwatched = threads.submit(launch, *command, one, check=False, VRAMPOOL_INTERCEPT=0)
        places = Counter(answer_of(launch(*command, other)))
    assert places.keys() == {"0", "cpu"}
    assert places["0"] > places["cpu"]
    assert "OutOfMemoryError" in unwatched.result().stderr, unwatched.result().stderr


def test_pytorchs_fraction_and_percentages_stay_shares_of_the_real_card():
    run("""
        watch(limit="3GiB")
        import torch
        from support.pytorch import take

        card, seen = vrampool.device_memory()[1], torch.cuda.mem_get_info()[1]
        assert card > seen == 3 * GIB, (card, seen)
        torch.cuda.set_per_process_memory_fraction(GIB / card)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(GIB / card, rel=1e-3)
        take(torch, 900 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            take(torch, 1200 * MIB)
        with torch.cuda.use_mem_pool(private := torch.cuda.MemPool()):  # PyTorch's own books, and own sum
            take(torch, 900 * MIB)

        vrampool.pool().limit = "50%"
        figures = vrampool.pool().limit, torch.cuda.mem_get_info()[1]
        assert figures == pytest.approx((card / 2, card / 2), rel=1e-3), (card, figures)
    """)


@needs("triton")
@pytest.mark.alone
def test_nvidias_libraries_and_triton_start_while_the_pool_holds_the_card_unused():
    launch(sys.executable, PROGRAMS / "full_card.py")
