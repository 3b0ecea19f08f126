"""NVIDIA GPUs: tile variants, kernel templates, launches, PTX and the simulator."""
