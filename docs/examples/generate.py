"""Greedy text generation with distilgpt2 split over the ranks. Needs `pip install transformers`.

    torchrun --nproc-per-node 3 generate.py "The quick brown fox" "Once upon a time"

Every prompt is in flight at once. Hidden states go forward along a ring of stages, and each new
token goes from the last stage back to the first over the wrap-around link. A prompt's first pass is
long and the rest are one token, and no stage has to be told which is coming.
"""

import argparse
import json

import stagewire
import torch
import torch.distributed as dist
from transformers import AutoTokenizer, DynamicCache, GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"


class Part:
    """This stage's layers, and their key-value cache for each prompt."""

    def __init__(self, stage, stages, device):
        whole = GPT2LMHeadModel.from_pretrained(MODEL, attn_implementation="sdpa").eval()
        body, count = whole.transformer, len(whole.transformer.h)
        self.blocks = body.h[
            stage.index * count // stages : (stage.index + 1) * count // stages
        ].to(device)
        for index, block in enumerate(self.blocks):
            block.attn.layer_idx = index  # its place in this stage's cache
        if stage.is_first:
            self.tokens, self.positions = body.wte.to(device), body.wpe.to(device)
        if stage.is_last:
            self.head = torch.nn.Sequential(body.ln_f, whole.lm_head).to(device)
        self.stage, self.device, self.caches = stage, device, {}

    def embed(self, tokens, start):
        positions = torch.arange(start, start + len(tokens), device=self.device)
        return (self.tokens(torch.tensor(tokens, device=self.device)) + self.positions(positions))[
            None
        ]

    def advance(self, prompt, hidden):
        """Run the layers, and pass on the hidden states or, from the last stage, the next token."""
        cache = self.caches.setdefault(prompt, DynamicCache())
        for block in self.blocks:
            hidden = block(hidden, past_key_values=cache)
        if self.stage.is_last:
            self.stage.send_forward(
                {"prompt": prompt, "token": int(self.head(hidden[0, -1]).argmax())}
            )
        else:
            self.stage.send_forward({"prompt": prompt, "hidden": hidden})


def lead(part, texts, new_tokens):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = [tokenizer.encode(text) or [tokenizer.bos_token_id] for text in texts]
    if max(map(len, prompts)) + new_tokens > tokenizer.model_max_length:
        raise ValueError(
            f"a prompt and its new tokens may total {tokenizer.model_max_length} tokens"
        )
    made = [[] for _ in prompts]
    for prompt, tokens in enumerate(prompts):
        part.advance(prompt, part.embed(tokens, 0))
    unfinished = len(prompts)
    while unfinished:
        message = part.stage.recv_forward()
        prompt, token = message["prompt"], message["token"]
        made[prompt].append(token)
        if len(made[prompt]) >= new_tokens or token == tokenizer.eos_token_id:
            unfinished -= 1
        else:
            part.advance(prompt, part.embed([token], len(prompts[prompt]) + len(made[prompt]) - 1))
    part.stage.send_forward(None)
    part.stage.recv_forward()  # every stage has stopped
    for tokens, new in zip(prompts, made, strict=True):
        print(json.dumps({"text": tokenizer.decode(tokens + new), "new_tokens": new}))


def follow(part):
    while (message := part.stage.recv_forward()) is not None:
        part.advance(message["prompt"], message["hidden"])
    part.stage.send_forward(None)


def main():
    parser = argparse.ArgumentParser(
        description="Generate text with distilgpt2 split over the ranks."
    )
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--new-tokens", type=int, default=20)
    options = parser.parse_args()

    dist.init_process_group("stagewire")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    pipe = stagewire.Pipeline(ring=True)
    (stage,) = pipe.stages
    part = Part(stage, pipe.num_stages, device)
    with torch.no_grad():
        if stage.is_first:
            lead(part, options.prompts, options.new_tokens)
        else:
            follow(part)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
