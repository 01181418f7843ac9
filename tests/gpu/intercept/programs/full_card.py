"""Five libraries each start while the pool holds the whole card unused. It goes on after one fails."""

import sys

import vrampool

vrampool.install()

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from support import GIB, MIB  # noqa: E402


@triton.jit
def double_rows(source, target, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(target + places, 2 * tl.load(source + places))


def double(matrix):
    if not matrix.is_cuda:
        return 2 * matrix
    target = torch.empty_like(matrix)
    double_rows[(len(matrix),)](matrix, target, matrix.shape[1])
    return target


def convolve(matrix):
    return torch.nn.functional.conv2d(matrix.view(4, 16, 32, 32), matrix[:9].view(16, 16, 3, 3))


FIRST_USES = {
    "cuBLAS": lambda matrix: matrix @ matrix,
    "cuSOLVER": lambda matrix: torch.linalg.qr(matrix).R.abs(),
    "cuDNN": convolve,
    "cuFFT": torch.fft.fft2,
    "Triton": double,
}


def leave_the_card_to_the_pool():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.empty(vrampool.device_memory()[0] - 24 * MIB, dtype=torch.uint8, device="cuda")
    free = vrampool.device_memory()[0]
    assert free < GIB, f"{free // MIB} MiB are free, so this shows nothing: {vrampool.stats()}"
    return free


def main():
    statuses = vrampool.install()
    assert statuses["driver"].state == statuses["torch"].state == "pooled", statuses
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    on_host = torch.randn(256, 256) + 64 * torch.eye(256)  # well conditioned, so that both sides agree
    on_card, failed = on_host.cuda(), []
    for library, use in FIRST_USES.items():
        before = leave_the_card_to_the_pool()
        try:
            torch.testing.assert_close(use(on_card).cpu(), use(on_host), rtol=1e-3, atol=0.05)
        except Exception as error:
            failed.append(f"{library}: {error!r}")
        print(f"{library}: {before // MIB} MiB free before, {vrampool.device_memory()[0] // MIB} after")
    sys.exit("\n".join(failed) or None)


main()
