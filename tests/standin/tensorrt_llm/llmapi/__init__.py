from .._release import RELEASE
from ..executor.result import RequestError
from ..sampling_params import GuidedDecodingParams
from .llm_args import KvCacheConfig, QuantAlgo, QuantConfig

__all__ = ["GuidedDecodingParams", "KvCacheConfig", "QuantAlgo", "QuantConfig", "RequestError"]

if RELEASE < "1.3":
    from .llm_args import BuildConfig

    __all__ += ["BuildConfig"]
