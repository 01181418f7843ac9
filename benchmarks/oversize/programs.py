"""Each program builds its models, and returns what runs one round. Two ways change the program itself:

by_hand     what most users write: save_on_cpu, Accelerate's offload, or moving whole models
prefetched  code tuned for the model, with pinned weights that are copied ahead of their use
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import accelerate
import torch
from transformers import LlamaForCausalLM

from ..report import GIB
from .models import DEVICE, forward, llama, tokens
from .prefetching import Prefetcher


class Setting(NamedTuple):
    way: str
    cap: int
    peak: int  # with no cap


def fitted(model: LlamaForCausalLM, setting: Setting, headroom: int) -> LlamaForCausalLM:
    if setting.way == "by_hand":
        placement = accelerate.infer_auto_device_map(
            model,
            max_memory={0: setting.cap - headroom, "cpu": 64 * GIB},
            no_split_module_classes=["LlamaDecoderLayer"],
        )
        return accelerate.dispatch_model(model.cpu(), placement)
    if setting.way == "prefetched" and setting.peak > setting.cap:
        Prefetcher(model.model.layers, setting.peak - setting.cap)  # its hooks keep it alive
    return model


def finetune(setting: Setting) -> Callable[[], float]:
    """Full fine-tuning with AdamW, on 8,192 tokens a step."""
    model, batch = llama(8).train(), tokens(8, 1024)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    by_hand = setting.way == "by_hand"

    def step() -> float:
        with torch.autograd.graph.save_on_cpu(pin_memory=True) if by_hand else nullcontext():
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return round(loss.item(), 1)  # attention's backward pass is not deterministic

    return step


def prefill(setting: Setting) -> Callable[[], float]:
    """One forward pass of 7 billion weights over 8,192 tokens."""
    model, batch = llama(32), tokens(8, 1024)
    model = fitted(model, setting, GIB)
    return lambda: forward(model, batch)


def decode(setting: Setting) -> Callable[[], float]:
    """The same model writes 4 tokens for each of 8 prompts."""
    model, prompts = llama(32), tokens(8, 32)
    model = fitted(model, setting, GIB // 2)
    return lambda: model.generate(prompts, max_new_tokens=4, do_sample=False, pad_token_id=0).sum().item()


def two_models(setting: Setting) -> Callable[[], float]:
    """Two models take turns of 8 passes, like the stages of a diffusion pipeline."""
    models, batch = [llama(16), llama(16)], tokens(4, 1024)
    home = "cpu" if setting.way == "by_hand" else DEVICE
    for model in models:
        model.to(home)

    @torch.no_grad()
    def turns() -> float:
        total = 0.0
        for model in models:
            model.to(DEVICE)
            total += sum(forward(model, batch) for _ in range(8))
            model.to(home)
        return total

    return turns


PROGRAMS = {program.__name__: program for program in (finetune, prefill, decode, two_models)}


def build(name: str, way: str, cap: int, peak: int) -> Callable[[], float]:
    torch.manual_seed(0)
    one_round = PROGRAMS[name](Setting(way, cap, peak))
    torch.cuda.synchronize()
    if way in ("by_hand", "prefetched"):  # they load on the card only to get the same random weights
        torch.cuda.reset_peak_memory_stats()
    return one_round
