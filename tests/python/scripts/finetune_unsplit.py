"""What docs/examples/finetune.py must print, from Hugging Face's own model and loss."""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

path, name, size = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
model, tokenizer = GPT2LMHeadModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
paragraphs = path.read_text().split("\n\n")
*batches, held_out = [paragraphs[i : i + size] for i in range(0, len(paragraphs), size)]


def loss_of(batch):
    padded = tokenizer(batch, padding=True, return_tensors="pt")
    labels = padded.input_ids.masked_fill(padded.attention_mask == 0, -100)
    return model(**padded, labels=labels).loss


for step, batch in enumerate(batches, 1):
    optimizer.zero_grad()
    loss = loss_of(batch)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    print(f"step {step}  loss {loss:.5f}  norm {norm:.5f}")
with torch.no_grad():
    print(f"held out  loss {loss_of(held_out):.5f}")
