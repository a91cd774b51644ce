from ...._lora import LoraConfig
from ...._release import only_in

__all__ = ["LoraConfig"]

only_in(__name__, "1.3", "1.4")
