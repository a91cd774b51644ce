"""What each backend must list, so that none passes by refusing."""

from pytest_trtllm.core.llm import FEATURES, MEDIA_FEATURES

ENDS = {"end_id", "pad_id", "ignore_eos", "token_ids"}
BEAMS = {"beam_width", "length_penalty", "beam_search_diversity_rate", "early_stopping"}
PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
SHAPING = {"temperature", "top_k", "top_p", "min_length"}
SAMPLING = SHAPING | PENALTIES | {"seed", "top_p_min", "top_p_decay", "top_p_reset_ids"}
SCORING = {"context_logits", "prompt_logprobs"}


def transformers():
    plain = FEATURES - MEDIA_FEATURES - {"json_schema", "cached_tokens", "adapter"}
    return {"plain": plain, "chat": plain | {"adapter"}, "t5": plain - SCORING}


def llama_cpp():
    outputs = {"token_ids", "logprobs", "stream", "prefix", "cached_tokens", "json_schema"}
    return {"plain": outputs | PENALTIES | {"temperature", "top_k", "top_p", "seed", "stop_words"}}


def tensorrt_llm(release, flow):
    always = ENDS | {"stop_words", "prefix", "cached_tokens"}
    plain = always | {"stream", "logprobs", "generation_logits"}
    if flow == "pytorch" and release != "1.0":
        plain |= {"forced"} | SCORING
    if flow == "engine":
        plain |= SAMPLING
        more = {"beams": plain | BEAMS, "t5": ENDS | SAMPLING | BEAMS | {"prefix", "logprobs"}}
    elif release >= "1.3":
        plain |= SAMPLING
        more = {
            "beams": always | BEAMS | (PENALTIES if release >= "1.4" else set()),
            "t5": plain - SCORING - {"prefix", "cached_tokens", "generation_logits", "forced"},
        }
    else:
        plain |= set() if release == "1.0" else SHAPING - {"min_length"}
        more = {"beams": always | BEAMS | PENALTIES | {"min_length"}}
    scoring = plain - {"cached_tokens"} | SCORING | {"json_schema"}
    return {"plain": plain, "scoring": scoring, "chat": plain | {"adapter"}, **more}
