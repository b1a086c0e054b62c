"""Writes one of OpenAI's GPT-2 models as a 16-bit GGUF file, so that llama.cpp can be timed on the same weights.

python to_gguf.py gpt2 gpt2-f16.gguf      # needs gguf, huggingface-hub and safetensors
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

LAYER = {
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def download(name: str) -> Path:
    return Path(hf_hub_download(f"openai-community/{sys.argv[1]}", name))


config = json.loads(download("config.json").read_bytes())
tensors = load_file(download("model.safetensors"))
ids = json.loads(download("vocab.json").read_bytes())
out = gguf.GGUFWriter(sys.argv[2], "gpt2")
out.add_block_count(config["n_layer"])
out.add_context_length(config["n_positions"])
out.add_embedding_length(config["n_embd"])
out.add_feed_forward_length(4 * config["n_embd"])
out.add_head_count(config["n_head"])
out.add_layer_norm_eps(1e-5)
out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
out.add_tokenizer_model("gpt2")
out.add_tokenizer_pre("gpt-2")
out.add_token_list(sorted(ids, key=ids.get))
out.add_token_types([gguf.TokenType.NORMAL] * 50256 + [gguf.TokenType.CONTROL])
out.add_token_merges(download("merges.txt").read_text(encoding="utf-8").rstrip("\n").split("\n")[1:])
out.add_bos_token_id(50256)
out.add_eos_token_id(50256)
out.add_add_bos_token(False)
out.add_tensor("token_embd.weight", tensors["wte.weight"].astype(np.float16))
out.add_tensor("position_embd.weight", tensors["wpe.weight"])
names = {"ln_f": "output_norm"} | {
    f"h.{i}.{ours}": f"blk.{i}.{theirs}" for i in range(config["n_layer"]) for ours, theirs in LAYER.items()
}
for ours, theirs in names.items():
    weight = tensors[ours + ".weight"]
    out.add_tensor(theirs + ".weight", np.ascontiguousarray(weight.T, np.float16) if weight.ndim == 2 else weight)
    out.add_tensor(theirs + ".bias", tensors[ours + ".bias"])
out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
