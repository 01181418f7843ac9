"""The pager's choices, with real kernels and a real bus."""

import pytest
from support.launching import needs, run

pytestmark = needs("torch")
LAYERS = """
        import torch, warnings
        warnings.simplefilter("ignore")
        watch(overflow="2GiB")
        torch.manual_seed(0)
        weights = [torch.randn(4096, 4096, device="cuda", dtype=torch.half) / 64 for _ in range(24)]

        def through_all(values):
            for weight in weights:
                values = values @ weight
            return values

        def shrink():
            vrampool.sleep()
            vrampool.pool().limit = 640 * MIB
            vrampool.wake()

        def paged_in_by(work):
            before = vrampool.stats().paged_in
            work()
            torch.cuda.synchronize()
            return vrampool.stats().paged_in - before
"""


@pytest.mark.alone  # other processes would slow the kernels that it times
@pytest.mark.parametrize(("rows", "is_fetched"), [(8, False), (4096, True)])
def test_weights_come_to_the_card_only_for_a_product_that_reads_them_again(rows, is_fetched):
    run(f"""{LAYERS}
        values = torch.randn({rows}, 4096, device="cuda", dtype=torch.half)
        expected = through_all(values).cpu()
        shrink()

        def one_round():
            assert torch.equal(through_all(values).cpu(), expected)

        moved = sorted([paged_in_by(one_round) for _ in range(10)][5:])[2]
        assert vrampool.stats().overflow >= 128 * MIB and (moved >= 128 * MIB) == {is_fetched}, moved
    """)


@pytest.mark.alone
@pytest.mark.parametrize("has_branches", [False, True])
def test_a_graph_that_does_not_fit_is_paged_in_pieces(has_branches):
    run(f"""{LAYERS}
        values, side = torch.randn(8192, 4096, device="cuda", dtype=torch.half), torch.cuda.Stream()
        count, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()

        def forked():
            result = values
            for weight in weights:
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    count.add_(1)
                result = result @ weight
                torch.cuda.current_stream().wait_stream(side)
                count.add_(1)
            return result

        step = forked if {has_branches} else lambda: through_all(values)
        expected = step().cpu()
        with torch.cuda.graph(graph):
            result = step()
        shrink()
        for _ in range(6):
            result.zero_()
            moved = paged_in_by(graph.replay)
            assert torch.equal(result.cpu(), expected)
        assert moved >= 128 * MIB and count.item() == {has_branches} * 7 * 48, moved
    """)


@needs("jax")
@pytest.mark.alone
def test_a_jitted_step_that_does_not_fit_follows_its_arguments_in_pieces():
    run("""
        import warnings
        warnings.simplefilter("ignore")
        watch(overflow="2GiB")
        import jax, jax.numpy as jnp, numpy

        @jax.jit
        def through_all(weights, values):
            for weight in weights:
                values = jnp.tanh(values @ weight)
            return values

        keys = jax.random.split(jax.random.key(0), 26)
        *weights, one, other = (jax.random.normal(key, (4096, 4096), "bfloat16") / 32 for key in keys)
        results = [through_all(weights, values) for values in (one, other)]
        expected = [numpy.asarray(result) for result in results]
        vrampool.sleep()
        vrampool.pool().limit = 640 * MIB
        vrampool.wake()
        for turn in range(8):
            results[turn % 2] = through_all(weights, (one, other)[turn % 2])
            assert (numpy.asarray(results[turn % 2]) == expected[turn % 2]).all()
    """)


def test_with_host_memory_used_up_too_pytorch_raises_its_own_error_and_goes_on():
    run("""
        import pytest, torch
        watch(limit="256MiB", overflow="512MiB")
        with pytest.warns(RuntimeWarning, match="begun to overflow"):
            larger_than_the_card = torch.ones(640 * MIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError, match=r"limit of 256\\.00 MiB.*at most 512\\.00 MiB"):
            torch.ones(256 * MIB, dtype=torch.uint8, device="cuda")
        assert larger_than_the_card.add_(1).min().item() == larger_than_the_card.max().item() == 2
    """)
