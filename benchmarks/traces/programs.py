"""More kinds of program than workloads.py has, for judging placement. All are seeded, with random weights.

`python -m benchmarks.traces.programs NAME FOLDER [SEED]` records one on a GPU.
"""

import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..workloads import _train


def diffusion(draws: random.Random) -> None:
    """Train a U-Net with attention at several resolutions, and sample from it in between."""
    import torch
    from torch import nn

    def stage(inputs: int, outputs: int) -> Any:
        layers = [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(32, outputs), nn.SiLU()]
        return nn.Sequential(*layers, nn.Conv2d(outputs, outputs, 3, padding=1), nn.SiLU())

    down = nn.ModuleList([stage(4, 192), stage(192, 384), stage(384, 768)])
    up = nn.ModuleList([stage(1536, 384), stage(768, 192), stage(384, 192)])
    middle, head = nn.TransformerEncoderLayer(768, 12, batch_first=True), nn.Conv2d(192, 4, 1)
    model = nn.ModuleList([down, up, middle, head]).cuda()

    def denoise(x: Any) -> Any:
        skips = []
        for layer in down:
            skips.append(layer(x))
            x = nn.functional.avg_pool2d(skips[-1], 2)
        x = middle(x.flatten(2).mT).mT.reshape(x.shape)
        for layer in up:
            x = layer(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return head(x)

    for _ in range(3):
        shapes = [(24, 4, draws.randrange(64, 129, 16), draws.randrange(64, 129, 16)) for _ in range(5)]
        batches = (torch.randn(shape, device="cuda") for shape in shapes)
        _train(model, batches, lambda x: (denoise(x) - x).square().mean())
        with torch.no_grad():
            x = torch.randn(8, 4, 192, 192, device="cuda")
            for _ in range(4):
                x = x - 0.1 * denoise(x)


def graph_network(draws: random.Random) -> None:
    """Train a graph attention network on sampled subgraphs, no two of one size."""
    import torch
    from torch_geometric.nn import GAT

    model = GAT(128, 256, 3, 40, heads=4).cuda()

    def loss_of(nodes: int) -> Any:
        edges = torch.randint(nodes, (2, nodes * draws.randint(6, 12)), device="cuda")
        return model(torch.randn(nodes, 128, device="cuda"), edges).square().mean()

    _train(model, (draws.randint(40_000, 120_000) for _ in range(30)), loss_of)


def experts(draws: random.Random) -> None:
    """Train a mixture of experts, where the data decide how many tokens each gets."""
    import torch
    from torch import nn

    def expert() -> Any:
        return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))

    with torch.device("cuda"):
        model = nn.ModuleList(nn.ModuleList(expert() for _ in range(8)) for _ in range(5))

    def loss_of(x: Any) -> Any:
        for layer in model:
            shares = torch.tensor([draws.lognormvariate(0, 0.6) for _ in layer], device="cuda")
            routes = torch.multinomial(shares, len(x), replacement=True)
            for number, one in enumerate(layer):
                tokens = (routes == number).nonzero()[:, 0]
                x = x.index_add(0, tokens, one(x[tokens]).float())
        return x.square().mean()

    _train(model, (torch.randn(32768, 1024, device="cuda") for _ in range(10)), loss_of)


def detection(draws: random.Random) -> None:
    """Train Mask R-CNN on images of many shapes, with many numbers of objects."""
    import torch
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None).cuda().train()

    def sample() -> tuple[Any, dict[str, Any]]:
        shape, count = (draws.randint(400, 800), draws.randint(400, 800)), draws.randint(1, 30)
        corners = 200 * torch.rand(count, 2, device="cuda")
        return torch.rand(3, *shape, device="cuda"), {
            "boxes": torch.cat([corners, corners + 20 + 150 * torch.rand_like(corners)], 1),
            "labels": torch.randint(1, 91, (count,), device="cuda"),
            "masks": torch.randint(2, (count, *shape), device="cuda", dtype=torch.uint8),
        }

    batches = (list(zip(*(sample() for _ in range(6)), strict=True)) for _ in range(8))
    _train(model, batches, lambda batch: sum(model(*batch).values()))


def embedding_server(draws: random.Random) -> None:
    """Embed batches of any size and length with BERT, and keep the latest answers."""
    import torch
    from transformers import BertConfig, BertModel

    with torch.device("cuda"):
        model = BertModel(BertConfig()).eval()
    answers: list[Any] = []
    with torch.no_grad():
        for _ in range(60):
            ids = torch.randint(30000, (draws.randint(4, 128), draws.randint(16, 512)), device="cuda")
            answers = [*answers[-7:], model(ids).last_hidden_state.half()]


def splatting(draws: random.Random) -> None:
    """Fit a cloud of points that is pruned and grown as it trains, with its optimizer's state."""
    import torch

    cloud = [torch.randn(400_000, width, device="cuda") for width in (3, 3, 4, 1, 48)]
    for _ in range(16):
        model = torch.nn.ParameterList(cloud)

        def loss_of(seen: Any, model: Any = model) -> Any:
            points = torch.cat([part[seen] for part in model], 1)
            return points[points[:, 0].argsort()].tanh().cumsum(1).square().mean()

        count = len(cloud[0])
        _train(model, (torch.rand(count, device="cuda") < draws.uniform(0.3, 0.9) for _ in range(5)), loss_of)
        kept, split = (torch.rand(count, device="cuda") < share for share in (0.9, draws.uniform(0.1, 0.45)))
        cloud = [torch.cat([part[kept], part[split]]).detach() for part in model]


def beam_search(draws: random.Random) -> None:
    """Translate with T5 and beams, whose caches are reordered for every token."""
    import torch
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(d_model=1024, d_ff=4096, num_heads=16, num_layers=4, decoder_start_token_id=0)
    with torch.device("cuda"):
        model = T5ForConditionalGeneration(config).eval()
    for _ in range(4):
        source = torch.randint(2, 32000, (draws.randint(16, 64), draws.randint(100, 500)), device="cuda")
        model.generate(source, num_beams=4, max_new_tokens=24, min_new_tokens=24)


def gaussian_process(draws: random.Random) -> None:
    """Refit an exact Gaussian process as its data grow, and score candidates."""
    import torch

    scale, points = torch.ones(8, device="cuda", requires_grad=True), torch.rand(4000, 8, device="cuda")
    for _ in range(24):
        points = torch.cat([points, torch.rand(draws.randint(100, 400), 8, device="cuda")])
        kernel = (-torch.cdist(points * scale, points * scale)).exp() + torch.eye(len(points), device="cuda")
        factor = torch.linalg.cholesky(kernel)
        factor.diagonal().log().sum().backward()
        with torch.no_grad():
            across = (-torch.cdist(points, torch.rand(draws.randint(2000, 20000), 8, device="cuda"))).exp()
            torch.linalg.solve_triangular(factor, across, upper=False).square().sum(0).argmax().item()


def tables(draws: random.Random) -> None:
    """Filter, join and group columns in CuPy, and keep some results."""
    import cupy as cp

    kept: list[Any] = []
    for _ in range(30):
        rows = draws.randint(5_000_000, 50_000_000)
        keys = cp.random.randint(0, rows // draws.randint(2, 50), rows)
        columns = [cp.random.random(rows, dtype=draws.choice([cp.float32, cp.float64])) for _ in range(4)]
        chosen = columns[0] < draws.uniform(0.1, 0.9)
        keys, columns = keys[chosen], [column[chosen] for column in columns]
        groups = cp.searchsorted(cp.unique(keys), keys)
        kept += [cp.bincount(groups, column)[groups] for column in columns[: draws.randint(0, 2)]]
        kept = draws.sample(kept, min(len(kept), 12))


def sparse_solver(draws: random.Random) -> None:
    """Assemble sparse systems in CuPy on two streams, and solve them by conjugate gradients."""
    import cupy as cp
    from cupyx.scipy import sparse
    from cupyx.scipy.sparse.linalg import cg

    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(2)]
    for number in range(12):
        with streams[number % 2] as stream:
            size = draws.randint(1_000_000, 4_000_000)
            places = tuple(cp.random.randint(0, size, (2, 8 * size), dtype=cp.int32))
            matrix = sparse.coo_matrix((cp.random.random(8 * size), places), (size, size)).tocsr()
            cg(matrix + matrix.T + 30 * sparse.identity(size, format="csr"), cp.ones(size), maxiter=12)
            stream.synchronize()


def jax_buckets(draws: random.Random) -> None:
    """Train a residual network in JAX on a few lengths, with an average of its weights."""
    import jax
    import jax.numpy as jnp

    def loss(weights: Any, x: Any) -> Any:
        for up, down in weights:
            x = x + jax.nn.gelu(x @ up) @ down
        return jnp.square(x).mean()

    gradient = jax.jit(jax.grad(loss))
    weights = average = [(jnp.full((1536, 6144), 1e-4), jnp.full((6144, 1536), 1e-4)) for _ in range(10)]
    for _ in range(30):
        steps = gradient(weights, jnp.ones((draws.choice([3000, 7000, 12000]), 1536)))
        weights = jax.tree.map(lambda weight, step: weight - 1e-3 * step, weights, steps)
        average = jax.block_until_ready(jax.tree.map(lambda old, new: (old + new) / 2, average, weights))


def model_zoo(draws: random.Random) -> None:
    """Load one vision model after another, tune it briefly, and keep its features."""
    import timm
    import torch

    features = []
    for name in ("convnext_small", "vit_base_patch16_224", "efficientnet_b2", "densenet121"):
        model = timm.create_model(name).cuda()
        batches = (torch.randn(draws.randint(32, 96), 3, 224, 224, device="cuda") for _ in range(3))
        _train(model, batches, lambda x, model=model: model(x).square().mean())
        with torch.no_grad():
            features.append(model.forward_features(torch.randn(128, 3, 224, 224, device="cuda")))


def recommender(draws: random.Random) -> None:
    """Train tables of many sizes on bags of any length, with dense gradients."""
    import torch
    from torch import nn

    with torch.device("cuda"):
        bags = nn.ModuleList(nn.EmbeddingBag(int(10 ** draws.uniform(3, 6.3)), 64) for _ in range(26))
        top = nn.Sequential(nn.Linear(26 * 26, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.Linear(2048, 1))

    def loss_of(rows: int) -> Any:
        ids = (torch.randint(len(bag.weight), (rows, draws.randint(1, 40)), device="cuda") for bag in bags)
        features = torch.stack([bag(some) for bag, some in zip(bags, ids, strict=True)], 1)
        return top((features @ features.mT).flatten(1)).square().mean()

    _train(nn.ModuleList([bags, top]), (draws.randint(30_000, 65_000) for _ in range(12)), loss_of)


def speech(draws: random.Random) -> None:
    """Train a Conformer on utterances of any length, with a CTC loss."""
    import torch
    from torchaudio.models import Conformer

    with torch.device("cuda"):
        model = torch.nn.ModuleList([Conformer(512, 8, 2048, 8, 31), torch.nn.Linear(512, 5000)])

    def loss_of(frames: int) -> Any:
        count = 30_000 // frames
        lengths = torch.full((count,), frames, device="cuda")
        hidden, _ = model[0](torch.randn(count, frames, 512, device="cuda"), lengths)
        words = torch.randint(1, 5000, (count, frames // 8), device="cuda")
        scores = model[1](hidden).log_softmax(2).transpose(0, 1)
        return torch.nn.functional.ctc_loss(scores, words, lengths, lengths // 8)

    _train(model, (draws.randint(200, 1500) for _ in range(12)), loss_of)


def volumes(draws: random.Random) -> None:
    """Smooth, resample and threshold scans in CuPy, and keep a projection of each."""
    import cupy as cp
    from cupyx.scipy import ndimage

    projections = []
    for _ in range(20):
        scan = cp.random.random([draws.randint(400, 700) for _ in range(3)], dtype=cp.float32)
        smooth = ndimage.zoom(ndimage.gaussian_filter(scan, 1), draws.uniform(0.7, 1.2), order=1)
        edges = cp.sqrt(sum(slope**2 for slope in cp.gradient(smooth)))
        projections.append(cp.where(edges > edges.mean(), smooth, 0).max(0))


def rollouts(draws: random.Random) -> None:
    """Gather frames step by step with a policy, join them, and train on shuffled parts."""
    import torch
    from torch import nn

    layers = [nn.Conv2d(4, 64, 8, 4), nn.ReLU(), nn.Conv2d(64, 128, 4, 2), nn.ReLU(), nn.Flatten()]
    policy = nn.Sequential(*layers, nn.Linear(128 * 81, 1024), nn.ReLU(), nn.Linear(1024, 18)).cuda()
    for _ in range(6):
        frames, choices = [], []
        with torch.no_grad():
            for _ in range(draws.randint(40, 100)):
                frames.append(torch.rand(256, 4, 84, 84, device="cuda"))
                choices.append(policy(frames[-1]).argmax(1))
        seen, chosen = torch.cat(frames), torch.cat(choices)
        batches = ((seen[part], chosen[part]) for part in torch.randperm(len(seen), device="cuda").chunk(4))
        _train(policy, batches, lambda batch: nn.functional.cross_entropy(policy(batch[0]), batch[1]))


ALL: dict[str, Callable[[random.Random], None]] = {
    program.__name__: program
    for program in (
        diffusion,
        graph_network,
        experts,
        detection,
        embedding_server,
        splatting,
        beam_search,
        gaussian_process,
        tables,
        sparse_solver,
        jax_buckets,
        model_zoo,
        recommender,
        speech,
        volumes,
        rollouts,
    )
}


def record(name: str, folder: str, seed: str = "0") -> None:
    import vrampool

    vrampool.install()
    with vrampool.record(Path(folder) / f"{name}.csv.gz"):
        ALL[name](random.Random(int(seed)))


if __name__ == "__main__":
    record(*sys.argv[1:])
