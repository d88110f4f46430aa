"""Generates text with an MoE model whose experts are spread over the PEs.

symfuse run -n 2 python generate.py "Why is the sky blue?"
"""

import argparse

from transformers import AutoTokenizer, TextStreamer

import symfuse.transformers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("prompt")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
parser.add_argument("--quantize", choices=["q8_0", "q4_0", "fp8", "int8"])
parser.add_argument("--layers", choices=["experts", "all"], default="experts")
parser.add_argument("--max-new-tokens", type=int, default=100)
parser.add_argument("--sample", action="store_true", help="sample, instead of taking the likeliest token")
arguments = parser.parse_args()

world = symfuse.init()
model = symfuse.transformers.from_pretrained(
    arguments.model, world, quantize=arguments.quantize, layers=arguments.layers
)

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
if tokenizer.chat_template:
    chat = [{"role": "user", "content": arguments.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
else:
    inputs = tokenizer(arguments.prompt, return_tensors="pt")

# Every PE generates the same tokens, and one prints them.
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if world.pe == 0 else None
model.generate(**inputs, max_new_tokens=arguments.max_new_tokens, do_sample=arguments.sample, streamer=streamer)
world.close()
