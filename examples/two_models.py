"""Serves two models in turn under a limit that holds only one. Each one's graph is captured once."""

import torch

import vrampool

WIDTH, LAYERS, BATCH = 4096, 12, 8


class Served:
    """Its weights, its graph's memory and its buffers all lie in one region."""

    def __init__(self, name: str) -> None:
        self.name = name
        with vrampool.region(name), torch.no_grad():
            layers = [torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS)]
            self.model = torch.nn.Sequential(*layers)
            self.input = torch.zeros(BATCH, WIDTH, device="cuda")
            self.model(self.input)  # loads the kernels, which a capture can't
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.output = self.model(self.input)
        vrampool.sleep(name)

    def answer(self, request: torch.Tensor) -> torch.Tensor:
        vrampool.wake(self.name)
        self.input.copy_(request)
        self.graph.replay()
        result = self.output.cpu()
        vrampool.sleep(self.name)
        return result


if __name__ == "__main__":
    vrampool.install("torch", limit="1GiB")
    models = [Served("chat"), Served("code")]
    request = torch.randn(BATCH, WIDTH)
    first = [model.answer(request) for model in models]
    for _ in range(5):
        assert all(model.answer(request).equal(answer) for model, answer in zip(models, first, strict=True))
    assert not first[0].equal(first[1])
    stats = vrampool.stats()
    print(f"{stats.asleep >> 20} MiB of models were served within {stats.peak_reserved >> 20} MiB")
