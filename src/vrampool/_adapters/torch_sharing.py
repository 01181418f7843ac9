"""The name under which pickles of shared tensors find what they need, in every version."""

from vrampool._adapters.torch.sharing import Handle, rebuild_tensor, rebuild_with_signs

__all__ = ["Handle", "rebuild_tensor", "rebuild_with_signs"]
