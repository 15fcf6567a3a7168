"""Hugging Face's Trainer, which asks for Gloo or NCCL by name."""

import os
import sys
from pathlib import Path

import torch.distributed as dist
from common import STEPS, device, make_optimizer
from replicas import EXAMPLES, check_weights, make_model
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    output_dir=sys.argv[2],
    use_cpu=device.type == "cpu",
    max_steps=STEPS,
    save_steps=STEPS,
    per_device_train_batch_size=len(EXAMPLES) // int(os.environ["WORLD_SIZE"]),
    lr_scheduler_type="constant",
    max_grad_norm=0,
    report_to="none",
    disable_tqdm=True,
)
model = make_model().to(device)
optimizers = make_optimizer(model.parameters()), None
Trainer(model, arguments, train_dataset=EXAMPLES, optimizers=optimizers).train()
check_weights(model)
assert Path(sys.argv[2], f"checkpoint-{STEPS}", "model.safetensors").exists()
dist.destroy_process_group()
