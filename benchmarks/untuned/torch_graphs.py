"""A PyTorch network of 2 billion weights, compiled into one CUDA graph. A round is two batches."""

from collections.abc import Callable

import torch
from torch._dynamo.utils import counters

DEVICE = "cuda"
BLOCKS, WIDTH, INNER_WIDTH, ROWS = 16, 4096, 16384, 8192


def start() -> None:
    torch.cuda.synchronize()


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = torch.nn.Linear(WIDTH, INNER_WIDTH, bias=False, device=DEVICE, dtype=torch.bfloat16)
        self.down = torch.nn.Linear(INNER_WIDTH, WIDTH, bias=False, device=DEVICE, dtype=torch.bfloat16)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values + self.down(torch.nn.functional.gelu(self.up(values)))


def build() -> Callable[[], float]:
    torch.manual_seed(0)
    network = torch.nn.Sequential(*(Block() for _ in range(BLOCKS))).eval()
    model = torch.compile(network, mode="reduce-overhead", fullgraph=True)
    batches = [torch.randn(ROWS, WIDTH, device=DEVICE, dtype=torch.bfloat16) for _ in range(2)]
    torch.cuda.synchronize()

    @torch.no_grad()
    def infer() -> float:
        total = sum(model(batch).sum(dtype=torch.float32).item() for batch in batches)
        if counters["inductor"]["cudagraph_skips"]:
            raise RuntimeError("PyTorch ran the model without a CUDA graph")
        return total

    return infer
