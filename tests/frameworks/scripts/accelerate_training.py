"""A training loop under Accelerate, which asks for Gloo or NCCL by name."""

from accelerate import Accelerator
from common import STEPS, device, make_optimizer
from replicas import EXAMPLES, check_weights, make_model
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=device.type == "cpu")
model = make_model()
loader = DataLoader(EXAMPLES, batch_size=len(EXAMPLES) // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, make_optimizer(model.parameters()), loader)
for _ in range(STEPS):
    (batch,) = loader
    optimizer.zero_grad()
    accelerator.backward(model(**batch).loss)
    optimizer.step()
assert len(accelerator.gather(batch["labels"]).unique(dim=0)) == len(EXAMPLES)
check_weights(accelerator.unwrap_model(model))
accelerator.end_training()
