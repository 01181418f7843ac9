"""PyTorch's storage methods, over the simulated device's memory, which PyTorch takes for the host's."""

import importlib.util
import pickle

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

WITHOUT_CUDA = """
    import pickle, torch, vrampool
    torch.cuda.init = lambda: None
    torch._C._cuda_getCurrentRawStream = lambda device: 0
"""


@pytest.mark.new_process
def test_a_storage_travels_by_pytorchs_own_methods(pool, monkeypatch):
    import torch

    import vrampool
    from vrampool._adapters.torch import sharing

    share, open_shared = torch.UntypedStorage._share_cuda_, torch.UntypedStorage._new_shared_cuda
    sharing.take_over_pickling()
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    storage = torch.from_dlpack(vrampool.empty(1024, "uint8")).fill_(3).untyped_storage()

    sent = share(storage)
    assert [type(field).__mro__[-2] for field in sent] == [int, bytes, int, int, bytes, int, bytes, int]
    run_python(
        WITHOUT_CUDA
        + f"""
    opened = torch.UntypedStorage._new_shared_cuda(*pickle.loads({pickle.dumps(sent)!r}))
    assert opened.tolist() == [3] * 1024
    opened[0] = 4
    try:
        opened._share_cuda_()
    except RuntimeError as error:
        assert "received from another process" in str(error)
    else:
        raise AssertionError
    """
    )
    assert storage[0] == 4
    assert open_shared(*sent[:2], 24, 1000, *sent[4:]).data_ptr() == storage.data_ptr() + 1000

    for at, damaged in [(1, b""), (1, b"\0" + sent[1][1:]), (2, 1025), (3, -1), (4, sent[4][:-1]), (4, b"")]:
        with pytest.raises(RuntimeError, match="its handle is damaged"):
            open_shared(*sent[:at], damaged, *sent[at + 1 :])

    monkeypatch.setenv("VRAMPOOL_SHARING", "torch")
    again = share(storage)
    assert again[1] == sent[1]
    assert {type(field) for field in again} == {int, bytes, bool}
    torch.TypedStorage._release_ipc_counter(*again[4:6], device=0)
    monkeypatch.setenv("VRAMPOOL_SHARING", "pytorch")
    with pytest.raises(vrampool.Error, match="VRAMPOOL_SHARING must be"):
        share(storage)
    del storage
    assert pool.free_unused().reserved == 0

    with pytest.raises(RuntimeError, match="CUDA"):  # PyTorch's own refusal
        share(torch.UntypedStorage(8))
