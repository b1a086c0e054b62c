"""What other servers and transformers call their options."""

from typing import Any

# Options that are not built here, each with the value that does nothing. Ignoring one would give a wrong answer, so the
# library and every dialect refuse them.
NOT_BUILT: dict[str, Any] = {
    # Other searches.
    **dict.fromkeys(["num_beam_groups", "guidance_scale"], 1),
    **dict.fromkeys(["diversity_penalty", "penalty_alpha"], 0),
    **dict.fromkeys(["use_beam_search"]),
    # Other constraints. The OpenAI dialect has `structured_outputs` and `response_format`.
    **dict.fromkeys(["structured_outputs", "structural_tag"]),
    **dict.fromkeys(["bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["sequence_bias", "logits_processors", "forced_eos_token_id", "eos_token_id"]),
    "response_format": {"type": "text"},
    # Other filters and penalties.
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "top_a", "mirostat", "dry_multiplier", "xtc_probability"], 0),
    **dict.fromkeys(["tfs_z", "encoder_repetition_penalty"], 1),
    # Lengths that count the prompt, and other inputs and outputs.
    **dict.fromkeys(["min_length", "priority"], 0),
    **dict.fromkeys(["max_length", "watermark", "suffix", "prompt_embeds", "adapter_id", "prompt_logprobs"]),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids", "tools", "functions"]),
}
# What transformers, vLLM, TGI and llama.cpp call options that we have.
OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "num_return_sequences": "n",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}
