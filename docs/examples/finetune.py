"""Fine-tunes all of distilgpt2 on any number of stages. Needs `pip install transformers`.

    torchrun --nproc-per-node 2 finetune.py TEXT_FILE --checkpoint DIR --steps 10
    torchrun --nproc-per-node 4 finetune.py TEXT_FILE --checkpoint DIR --schedule ZBV --replicas 2

The second resumes the first under another split. Each microbatch is one paragraph at its own
length, which schedules take from torch 2.14 on. The text's last batch is kept for evaluation.
"""

import argparse
import re
from pathlib import Path

import stagewire
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import Schedule1F1B, ScheduleZBVZeroBubble
from transformers import AutoTokenizer, GPT2LMHeadModel

# Keyed by each weight's name, and not by its place in one rank's optimizer.
BY_NAME = StateDictOptions(flatten_optimizer_state_dict=True)


class Embedding(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.tokens, self.positions = body.wte, body.wpe

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]


def split(name, mine, count):
    """The modules of the stages `mine`, and one module that has their layers by name."""
    # With no dropout, so that the losses can be compared with the unsplit model's.
    whole = GPT2LMHeadModel.from_pretrained(name, attn_implementation="sdpa").eval()
    whole.lm_head.weight = nn.Parameter(whole.lm_head.weight.detach().clone())  # tied again below
    layers = {"embedding": Embedding(whole.transformer)}
    layers |= {f"block{number}": block for number, block in enumerate(whole.transformer.h)}
    layers["head"] = nn.Sequential(whole.transformer.ln_f, whole.lm_head)
    names = [list(layers)[i * len(layers) // count : (i + 1) * len(layers) // count] for i in mine]
    parts = [nn.Sequential(*(layers[each] for each in part)) for part in names]
    return parts, nn.ModuleDict({each: layers[each] for part in names for each in part})


def summed_loss(logits, tokens):
    return F.cross_entropy(logits[0, :-1], tokens[0, 1:], reduction="sum")


def read_batches(options, size, device):
    paragraphs = re.split(r"\n\s*\n", options.text.read_text("utf-8-sig").strip())
    encoded = AutoTokenizer.from_pretrained(options.model)(paragraphs, truncation=True).input_ids
    texts = [torch.tensor([ids], device=device) for ids in encoded if len(ids) > 1]
    if len(texts) < 2 * size:
        raise SystemExit(f"this needs {2 * size} paragraphs, and the text has {len(texts)}")
    return [texts[start : start + size] for start in range(0, len(texts) - size + 1, size)]


def state_of(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer, options=BY_NAME) if model else ({}, {})
    return {"model": weights, "optimizer": moments, "step": step}


def resume(directory, model, optimizer):
    """Returns the number of steps that have been taken."""
    if not (directory and (directory / ".metadata").exists()):
        return 0
    state = state_of(model, optimizer, 0)
    dcp.load(state, checkpoint_id=directory)
    if model:
        loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, optimizer, **loaded, options=BY_NAME)
    return state["step"]


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def parse_options():
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 over the ranks.")
    parser.add_argument("text", type=Path, help="paragraphs with blank lines between them")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="any GPT-2")
    parser.add_argument("--schedule", choices=["1F1B", "ZBV"], default="1F1B")
    parser.add_argument("--replicas", type=int, default=1, help="of each stage, under FSDP2")
    parser.add_argument("--microbatches", type=int, help="4, or one for each stage if that is more")
    parser.add_argument("--steps", type=int, help="stop after this step, and not at the text's end")
    parser.add_argument("--checkpoint", type=Path, help="a directory to resume from and save to")
    return parser.parse_args()


def main():
    options = parse_options()
    dist.init_process_group("stagewire")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    shape = dist.get_world_size() // options.replicas, options.replicas
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp"))
    group, replicas = mesh.get_group("pp"), mesh.get_group("dp")

    is_v = options.schedule == "ZBV"
    placement = stagewire.Placement(group.size(), 2 if is_v else 1, "v" if is_v else "loop")
    mine, count = placement.stages_of(group.rank()), placement.num_stages
    parts, model = split(options.model, mine, count)
    model.to(device)
    for part in parts if options.replicas > 1 else ():
        for module in *part, part:
            fully_shard(module, mesh=mesh["dp"])
    copies = [model.embedding.tokens.weight] if "embedding" in model else []
    copies += [model.head[1].weight] if "head" in model else []
    tied = stagewire.TiedWeights({"embedding": copies}, group)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW([{"params": weights}], lr=5e-5)

    stages = [
        stagewire.PipelineStage(part, index, count, device, group)
        for index, part in zip(mine, parts, strict=True)
    ]
    loss_fn = stagewire.StepLoss(summed_loss, group, replicas)
    microbatches = options.microbatches or max(4, count)
    if is_v:
        schedule = ScheduleZBVZeroBubble(stages, microbatches, loss_fn)
    else:
        schedule = Schedule1F1B(stages[0], microbatches, loss_fn)

    def run(call, batch):
        texts = batch[replicas.rank() :: replicas.size()]
        loss_fn.begin(tokens.shape[1] - 1 for tokens in texts)
        # Logits of different lengths cannot be joined, so none are returned.
        call(arg_mbs=[(tokens,) for tokens in texts], target_mbs=texts, return_outputs=False)
        return loss_fn.end()

    *batches, held_out = read_batches(options, microbatches * options.replicas, device)
    step = resume(options.checkpoint, model, optimizer)
    for batch in batches[step : options.steps]:
        optimizer.zero_grad()
        loss = run(schedule.step, batch)
        tied.sum_gradients()
        norm = stagewire.clip_grad_norm_(weights, 1.0, group=group)
        optimizer.step()
        step += 1
        say(f"step {step}  loss {loss:.5f}  norm {norm:.5f}")
    if options.checkpoint:
        dcp.save(state_of(model, optimizer, step), checkpoint_id=options.checkpoint)
    with torch.no_grad():
        say(f"held out  loss {run(schedule.eval, held_out):.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
