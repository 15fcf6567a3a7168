"""A tiny language model for the data-parallel trainers, and the weights that one process reaches.

Every step takes the whole data set, so the order in which a trainer deals it out does not matter.
"""

import torch
import torch.distributed as dist
from common import STEPS, VOCABULARY, device, make_optimizer, passed
from transformers import LlamaConfig, LlamaForCausalLM

_TOKENS = torch.randint(VOCABULARY, (8, 16), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row} for row in _TOKENS]


def make_model():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
        attn_implementation="eager",
    )
    return LlamaForCausalLM(config)


def check_weights(trained):
    expected, losses = make_model(), []
    optimizer = make_optimizer(expected.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = expected(input_ids=_TOKENS, labels=_TOKENS).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1, losses  # or wrong gradients could pass
    torch.testing.assert_close(
        trained.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5, check_device=False
    )
    backend = dist.group.WORLD._get_backend(device)
    assert dist.get_backend() == ("nccl" if device.type == "cuda" else "gloo")
    assert backend.name() == "stagewire"
    assert dist.group.WORLD._get_sequence_number_for_group() > STEPS
    passed("training")
