"""transformers' own models on PyTorch, with their keys and values in pages, usually on a GPU."""

import os

# transformers would otherwise fetch kernels from Hugging Face as it runs, and report its use.
os.environ.setdefault("USE_HUB_KERNELS", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
