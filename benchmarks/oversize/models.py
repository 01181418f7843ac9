"""The Llama that all the programs use. Importing this does not start CUDA."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

DEVICE = "cuda"
WIDTH, INNER_WIDTH, HEADS, VOCABULARY = 4096, 12288, 32, 32768


def llama(layers: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=INNER_WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        vocab_size=VOCABULARY,
        eos_token_id=None,
    )
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, shape, device=DEVICE)


@torch.no_grad()
def forward(model: LlamaForCausalLM, batch: torch.Tensor) -> float:
    return model(batch, use_cache=False, logits_to_keep=1).logits.float().sum().item()


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())
