"""Prints the greedy tokens that transformers itself makes for each prompt."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
made = []
for text in sys.argv[1:]:
    prompt = tokenizer(text, return_tensors="pt").to(device)
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=20)
    made.append(tokens[0, prompt.input_ids.shape[1] :].tolist())
print(json.dumps(made))
