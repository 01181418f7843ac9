"""offloaded_model.py FOLDER: Accelerate places a model of 1.25 GiB. It knows nothing of vrampool."""

import json
import sys
from pathlib import Path

import accelerate
import torch
from torch import nn

LAYERS, WIDTH = 80, 2048


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)

    def forward(self, values):
        return values + super().forward(values).tanh()


torch.manual_seed(0)
torch.set_num_threads(1)
# Overlapping views of one storage: every layer differs, and the file stays small.
numbers = torch.randn(WIDTH * (WIDTH + LAYERS)) / WIDTH
weights = {f"{i}.weight": numbers[i * WIDTH :][: WIDTH * WIDTH].view(WIDTH, WIDTH) for i in range(LAYERS)}
torch.save(weights, checkpoint := Path(sys.argv[1], "weights.bin"))

with accelerate.init_empty_weights():
    model = nn.Sequential(*(Layer() for _ in range(LAYERS)))
model = accelerate.load_checkpoint_and_dispatch(model, str(checkpoint), device_map="auto")

expected = batch = torch.randn(4, WIDTH)
for weight in weights.values():
    expected = expected + (expected @ weight.T).tanh()
with torch.no_grad():
    torch.testing.assert_close(model(batch.cuda()).cpu(), expected, rtol=1e-4, atol=1e-4)
print(json.dumps([str(place) for place in model.hf_device_map.values()]))
