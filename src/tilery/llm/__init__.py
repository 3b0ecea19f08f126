"""Language models from Hugging Face checkpoints and GGUF files, compiled with a KV cache."""

from tilery.llm.loading import load
from tilery.llm.model import LanguageModel
from tilery.llm.text import Tokenizer

__all__ = ["LanguageModel", "Tokenizer", "load"]
