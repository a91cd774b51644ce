"""The width of the narrowest number in each format that an engine defines, by its exact name."""

from __future__ import annotations

from ..core.precision import DTYPES

# The members of TensorRT-LLM's QuantAlgo, which are ModelOpt's names too.
_TENSORRT_LLM = {
    8: """fp8 fp8_block_scales fp8_per_channel_per_token int8 w8a16 w8a16_gptq
        w8a8_sq_per_channel w8a8_sq_per_tensor_plugin w8a8_sq_per_channel_per_token_plugin
        w8a8_sq_per_channel_per_tensor_plugin w8a8_sq_per_tensor_per_token_plugin""",
    4: """nvfp4 w4a16 w4a16_awq w4a16_gptq w4a16_mxfp4 w4a8_awq w4a8_nvfp4_fp8 w4a8_mxfp4_fp8
        w4a8_mxfp4_mxfp8 w4a8_qserve_per_group w4a8_qserve_per_channel""",
}
# The methods and cache types of transformers, vLLM and SGLang that have only one width.
_PYTORCH = {
    8: "fp8_e4m3 fp8_e5m2 fbgemm_fp8 mxfp8 w8a8 w8a8_int8 w8a8_fp8 eetq",
    4: "int4 fp4 nf4 mxfp4 modelopt_fp4 w4a8 awq",
}
_LLAMA_CPP = {
    8: "q8_0",
    6: "q6_k",
    5: "q5_0 q5_1 q5_k q5_k_s q5_k_m",
    4: "q4_0 q4_1 q4_k q4_k_s q4_k_m iq4_nl iq4_xs",
    3: "q3_k q3_k_s q3_k_m q3_k_l iq3_xxs iq3_xs iq3_s iq3_m",
    2: "q2_k q2_k_s iq2_xxs iq2_xs iq2_s iq2_m",
}
UNQUANTISED = 16
BITS: dict[str | None, int] = dict.fromkeys((None, *DTYPES), UNQUANTISED) | {
    name: bits
    for table in (_TENSORRT_LLM, _PYTORCH, _LLAMA_CPP)
    for bits, names in table.items()
    for name in names.split()
}
