"""OLMo-core's Trainer on a pipelined transformer. It asks for Gloo and NCCL by name."""

import sys

import torch
import torch.distributed as dist
from common import (
    LENGTH,
    MICROBATCHES,
    ROWS,
    STEPS,
    VOCABULARY,
    WIDTH,
    compare,
    device,
    whole_batch,
)
from olmo_core.data import DataLoaderBase
from olmo_core.data.utils import get_labels
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.distributed.utils import get_local_tensor
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import SkipStepAdamWConfig
from olmo_core.train import (
    Duration,
    TrainerConfig,
    prepare_training_environment,
    teardown_training_environment,
)
from olmo_core.train.callbacks import Callback, CheckpointerCallback
from olmo_core.train.train_module import (
    TransformerDataParallelConfig,
    TransformerPipelineParallelConfig,
    TransformerTrainModuleConfig,
)

MODEL = TransformerConfig.llama_like(
    d_model=WIDTH, vocab_size=VOCABULARY, n_layers=8, n_heads=2, hidden_size_multiple_of=16
)
# With a skip-step optimiser, OLMo-core relays the loss with an isend that nobody waits for.
OPTIMIZER = SkipStepAdamWConfig(lr=0.003)


def batch(step):
    tokens, _ = whole_batch(step)
    return {"input_ids": tokens.sort().values}  # sorted, so that there is something to learn


class Loader(DataLoaderBase):
    total_batches = STEPS

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass

    def reshuffle(self, epoch=None, **_):
        self._epoch = epoch

    def _iter_batches(self):
        return map(batch, range(STEPS))

    def get_mock_batch(self):
        return batch(0)


class Losses(Callback):
    def log_metrics(self, step, metrics):
        if "train/CE loss" in metrics:
            losses.append(metrics["train/CE loss"])

    def post_step(self):
        relayed.append(module.optimizers[0].latest_loss.item())


def one_process(model):
    optimizer = OPTIMIZER.build(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        data = batch(step)
        loss = model(data["input_ids"], labels=get_labels(data)).loss
        # torch's schedules divide the gradients, although OLMo-core's loss is a mean already.
        (loss / MICROBATCHES).backward()
        optimizer.step()
        yield loss.item()


backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
prepare_training_environment(backend=backend, shared_filesystem=True)

whole = MODEL.build()
whole.init_weights(device=device, max_seq_len=LENGTH)
module = TransformerTrainModuleConfig(
    rank_microbatch_size=ROWS * LENGTH,
    max_sequence_length=LENGTH,
    optim=OPTIMIZER,
    dp_config=TransformerDataParallelConfig(name=DataParallelType.fsdp),
    pp_config=TransformerPipelineParallelConfig(degree=dist.get_world_size()),
).build(MODEL.build(init_device="meta"))
for part in module.model_parts:  # each stage has drawn its own weights
    for name, parameter in part.named_parameters():
        get_local_tensor(parameter.data).copy_(whole.get_parameter(name).data)

losses, relayed, folder = [], [], sys.argv[2]
loader = Loader(work_dir=folder, global_batch_size=MICROBATCHES * ROWS * LENGTH)
TrainerConfig(
    save_folder=folder,
    max_duration=Duration.steps(STEPS),
    metrics_collect_interval=1,
    callbacks={
        "losses": Losses(),
        "checkpointer": CheckpointerCallback(pre_train_checkpoint=False),
    },
).build(module, loader).fit()
expected = list(one_process(whole))
torch.testing.assert_close(relayed, expected, rtol=1e-5, atol=0)
compare("trainer", losses, expected)
teardown_training_environment()
