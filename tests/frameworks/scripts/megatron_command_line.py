"""Starts as Megatron's pretrain() does, from the arguments after the device, and then trains."""

import sys

import torch.distributed as dist
from common import passed
from megatron.training import get_signal_handler, initialize_megatron
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron_training import train

del sys.argv[1]

run_config = pretrain_cfg_container_from_args(parse_and_validate_args())
set_run_config(run_config)
initialize_megatron(
    training=True,
    skip_dependency_compilation=True,  # of the data set's index builder
)
assert dist.get_backend() == "nccl"
# It raises under any backend name but "nccl" and "gloo".
assert get_signal_handler().signals_received() == [0] * dist.get_world_size()
passed("start")
train("training", run_config.model.transformer)
dist.destroy_process_group()
