"""Gpu profiles: what is known of each card, and how well."""

from allocsim.models.gpus.catalog import GpuOrName, find_gpu, known_gpus
from allocsim.models.gpus.figure import Figure
from allocsim.models.gpus.machine import Machine
from allocsim.models.gpus.profile import Gpu

__all__ = ["Figure", "Gpu", "GpuOrName", "Machine", "find_gpu", "known_gpus"]
