"""A backward pass that starts in a region makes its gradients there."""

from typing import Any

import torch

from vrampool import _core


def follow_regions() -> None:
    """PyTorch's threads for backward passes serve every caller, so such a pass runs on the caller's own."""
    run_backward = torch.autograd.graph._engine_run_backward

    def on_this_thread(*arguments: Any, **keywords: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*arguments, **keywords)

    for module in (torch.autograd, torch.autograd.graph):
        vars(module)["_engine_run_backward"] = _core.by_region(run_backward, on_this_thread)
