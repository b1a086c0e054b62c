"""Runs a peer's own Python package, so it needs the peers' environment and none of ours.

python in_process.py logits MODEL IDS.npy OUT.npy   # MODEL is a GGUF file or an OpenVINO folder
python in_process.py generate FOLDER                # OpenVINO: a line of JSON in, and an empty line out when it is done
"""

import json
import sys

import numpy as np


def logits(model: str, ids_file: str, out_file: str) -> None:
    """OpenVINO's batching pipeline gives no logits, so these come from its plain one."""
    ids = np.load(ids_file)
    if model.endswith(".gguf"):
        from llama_cpp import Llama

        llama = Llama(model, logits_all=True, flash_attn=True, verbose=False)
        llama.eval(ids.tolist())
        np.save(out_file, llama.scores[: len(ids)])
    else:
        import openvino

        request = openvino.Core().compile_model(f"{model}/openvino_model.xml", "CPU").create_infer_request()
        inputs = {
            "input_ids": ids[None],
            "attention_mask": np.ones_like(ids)[None],
            "position_ids": np.arange(len(ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        np.save(out_file, request.infer(inputs)["logits"][0])


def generate(folder: str) -> None:
    """It cuts to the top 40 tokens before top-p, as llama-server does by default."""
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 3  # GB
    scheduler.max_num_batched_tokens = 512
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
    for line in sys.stdin:
        request = json.loads(line)
        prompts = request.pop("prompts")
        config = genai.GenerationConfig(**request, ignore_eos=True, do_sample=True, top_k=40)
        pipeline.generate(prompts, [config] * len(prompts))
        print(flush=True)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    (logits if command == "logits" else generate)(*arguments)
