"""What a PyTorch data loader does to an allocator."""

from support import MIB


def prefetch(torch, count, copier):
    for _ in range(count):
        with torch.cuda.stream(copier):
            batch = torch.ones(8 * MIB, device="cuda")
        torch.cuda.current_stream().wait_stream(copier)
        batch.record_stream(torch.cuda.current_stream())
        assert batch.sum().item() == 8 * MIB


def upload(torch, count, target):
    for _ in range(count):
        target.copy_(torch.empty(target.numel(), dtype=torch.uint8, pin_memory=True), non_blocking=True)
        torch.cuda.current_stream().synchronize()
