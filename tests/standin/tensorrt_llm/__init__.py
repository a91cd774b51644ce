"""A stand-in for NVIDIA's package. The README beside this folder says how far to trust it."""

import os

from ._release import VERSION
from .llmapi.llm import LLM
from .llmapi.mpi_session import mpi_barrier, mpi_rank
from .sampling_params import SamplingParams

__all__ = ["LLM", "SamplingParams", "mpi_barrier", "mpi_rank"]
__version__ = VERSION

if {"SLURM_NODELIST", "SLURM_STEP_ID"} <= os.environ.keys():
    raise RuntimeError("MPI_Init failed: direct launched by srun, without its PMI")

print(f"[TensorRT-LLM] TensorRT LLM version: {__version__}", flush=True)
