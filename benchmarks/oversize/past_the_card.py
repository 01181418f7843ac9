"""A Llama with more weights than the real card holds. Each layer has a seed, so it can be made alone."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from .models import DEVICE, forward, llama, tokens, weight_bytes


def make_layer(config: Any, number: int) -> LlamaDecoderLayer:
    torch.manual_seed(1 + number)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(DEVICE):
            return LlamaDecoderLayer(config, number).eval()
    finally:
        torch.set_default_dtype(torch.float32)


class PassingLayer(torch.nn.Module):
    """Has weights only while it runs."""

    def __init__(self, config: Any, number: int) -> None:
        super().__init__()
        self._config, self._number = config, number

    def forward(self, *arguments: object, **keywords: object) -> torch.Tensor:
        return make_layer(self._config, self._number)(*arguments, **keywords)


def begin(nbytes: int) -> tuple[LlamaForCausalLM, torch.Tensor, range]:
    """The model before it has its layers, its input, and the numbers of the layers that make up `nbytes`."""
    torch.manual_seed(0)
    model, batch = llama(1), tokens(4, 1024)
    return model, batch, range(math.ceil(nbytes / weight_bytes(model.model.layers[0])))


def set_layers(model: LlamaForCausalLM, layers: Iterable[torch.nn.Module]) -> None:
    model.model.layers = torch.nn.ModuleList(layers)
    model.config.num_hidden_layers = len(model.model.layers)


def build(nbytes: int) -> Callable[[], float]:
    model, batch, numbers = begin(nbytes)
    set_layers(model, (make_layer(model.config, number) for number in numbers))
    torch.cuda.synchronize()
    return lambda: forward(model, batch)


def reference(nbytes: int) -> tuple[float, float]:
    """The result with no paging, and the seconds of a pass on a card that is large enough."""
    model, batch, numbers = begin(nbytes)
    set_layers(model, (PassingLayer(model.config, number) for number in numbers))
    result = forward(model, batch)
    # One layer is far larger than the card's cache, so repeating it takes as long as running them all.
    set_layers(model, [make_layer(model.config, 0)] * len(numbers))
    began = time.perf_counter()
    forward(model, batch)
    return result, time.perf_counter() - began
