"""Download MiniLM, compile it, and rank a few sentences against a query."""

import statistics
import sys
import time
import timeit

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilery

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner opens at six.",
    "Compiling a deep-learning model to native code cuts its inference time.",
    "She ran the marathon faster than last year.",
    "Fusing operators saves trips through memory.",
    "Penguins cannot fly, but they swim well.",
]


def main():
    query = " ".join(sys.argv[1:]) or QUERY
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")

    start = time.perf_counter()
    model = tilery.compile(path)
    print(f"Compiled MiniLM in {time.perf_counter() - start:.2f} s: {model.signature}\n")

    def tokenize_texts(texts):
        encodings = tokenizer.encode_batch(texts)
        return {
            "input_ids": np.array([e.ids for e in encodings]),
            "attention_mask": np.array([e.attention_mask for e in encodings]),
            "token_type_ids": np.array([e.type_ids for e in encodings]),
        }

    def compute_embeddings(inputs):
        summed = (model(**inputs) * inputs["attention_mask"][..., None]).sum(axis=1)
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)

    query_inputs = tokenize_texts([query])
    scores = compute_embeddings(tokenize_texts(SENTENCES)) @ compute_embeddings(query_inputs)[0]
    print(query)
    for score, sentence in sorted(zip(scores, SENTENCES), reverse=True):
        print(f"  {score:5.2f}  {sentence}")

    median = statistics.median(timeit.repeat(lambda: model(**query_inputs), number=1, repeat=200))
    tokens = query_inputs["input_ids"].size
    print(f"\nOne query of {tokens} tokens takes {median * 1e3:.2f} ms on {model.threads} threads.")


if __name__ == "__main__":
    main()
