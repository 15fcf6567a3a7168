"""Lightning's Trainer with DDP, which asks for the device's default backend."""

import os
import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from common import STEPS, device, make_optimizer
from replicas import EXAMPLES, check_weights, make_model
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return make_optimizer(self.parameters())


size = int(os.environ["WORLD_SIZE"])
# Lightning lets ranks share a GPU only if it takes them to be on different hosts.
devices = 1 if device.type == "cuda" and torch.cuda.device_count() < size else size
trainer = lightning.Trainer(
    accelerator=device.type,
    strategy="ddp",
    devices=devices,
    num_nodes=size // devices,
    max_steps=STEPS,
    default_root_dir=sys.argv[2],
    logger=False,
    enable_progress_bar=False,
)
module = Module()
trainer.fit(module, DataLoader(EXAMPLES, batch_size=len(EXAMPLES) // size))
check_weights(module.model)
assert list(Path(sys.argv[2], "checkpoints").glob("*.ckpt"))
dist.destroy_process_group()
