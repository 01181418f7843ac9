"""The name under which pickles of shared tensors find their function, in every version."""

from vrampool._adapters.torch.sharing import rebuild_tensor

__all__ = ["rebuild_tensor"]
