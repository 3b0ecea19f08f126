"""What the architectures share: the forward pass's inputs, projections and KV cache attention."""

from __future__ import annotations

import math

import numpy as np

from tilery import graph
from tilery.graph import Constant, Function, Operand, Value, constant, parameter
from tilery.ir import Var
from tilery.llm.config import Config
from tilery.llm.weights import Weights
from tilery.tensor.quantized import QuantizedWeight


class DecoderBuilder(graph.Builder):
    """Builds the forward pass on [batch, length] tokens, for prefill and decode. Its inputs are:

    - `inputs_embeds` and `position_ids`, the tokens' embeddings and positions;
    - `logits_indices`, the indices along `length` of the tokens whose logits are returned;
    - `window_start` and `window_length`, whose sum is the KV length with these tokens. No sliding
      window includes a position before `window_start`;
    - each layer's KV cache, with the key heads before the value heads, which is updated in place.
    """

    def __init__(self, config: Config, weights: Weights, cache_dtype: str) -> None:
        super().__init__()
        self.config, self._weights, self._cache_dtype = config, weights, cache_dtype
        batch, length = self._token_shape = Var("batch"), Var("length")
        self._window = Var("window_start"), Var("window_length")
        self.inputs_embeds = parameter(
            "inputs_embeds", (batch, length, config.hidden_size), "float32"
        )
        self.position_ids = parameter("position_ids", (batch, length), "int64")
        self._logits_indices = parameter("logits_indices", (Var("logits_count"),), "int64")
        self._kv_length = self._window[0] + self._window[1]
        shape = batch, 2 * config.num_kv_heads, self._kv_length + Var("unused"), config.head_dim
        names = [f"kv_cache{layer}" for layer in range(config.num_layers)]
        self._caches = [parameter(name, shape, cache_dtype) for name in names]
        self._updated_caches: list[Value] = []

    def load_weight(self, name: str, *shape: int) -> np.ndarray:
        """Return the tensor `name`, which must have `shape`, in the checkpoint's dtype."""
        return self._weights.get_tensor(name, *shape).read_array()

    def load_vector(self, name: str, size: int) -> Constant:
        return Constant(self.load_weight(name, size).astype(np.float32))

    def emit_projection(
        self, x: Operand, name: str, in_features: int, out_features: int, has_bias: bool = False
    ) -> Value:
        """Apply the `torch.nn.Linear` module `name` to `x`."""
        projection = self._weights.read_projection(name, in_features, out_features)
        if projection.input_order is not None:
            x = self.call("take", x, Constant(projection.input_order), axis=2)
        bias_name = f"{name}.bias" if has_bias or projection.has_bias else None
        return self.emit_linear(x, projection.matrix, bias_name)

    def emit_linear(
        self, x: Operand, matrix: np.ndarray | QuantizedWeight, bias_name: str | None = None
    ) -> Value:
        y = self.call("matmul", x, Constant(matrix), out_dtype="float32")
        return self.call("add", y, self.load_vector(bias_name, matrix.shape[1])) if bias_name else y

    def emit_reshape(self, x: Operand, *sizes: int) -> Value:
        """Reshape `x` to [batch, length, *sizes]."""
        return self.call("reshape", x, shape=(*self._token_shape, *sizes))

    def emit_attention(self, layer: int, query: Operand, key: Operand, value: Operand) -> Value:
        """Emit causal attention on [batch, length, heads, head_dim] operands, and merge heads."""
        c, call, window = self.config, self.call, self.config.sliding_windows[layer]
        indices: list[Operand] = [
            call("expand_dims", call("arange", start=self._token_shape[0]), axis=(1, 2)),
            call("arange", start=2 * c.num_kv_heads),
            self.emit_reshape(self.position_ids, 1),
        ]
        new_kv = call("astype", call("concat", [key, value], axis=2), dtype=self._cache_dtype)
        cache = call("index_put", self._caches[layer], indices, new_kv)
        self._updated_caches.append(cache)

        start, end = self._window[0] if window else 0, self._kv_length
        kv = call("strided_slice", cache, axes=[2], begin=[start], end=[end], assume_inbound=True)
        halves = self.unpack_tuple(call("split", kv, indices_or_sections=2, axis=1))
        keys, values = (call("astype", half, dtype="float32") for half in halves)
        # The query heads of a group are rows of one GEMM, which reads their KV head only once.
        query = self.emit_reshape(query, c.num_kv_heads, c.num_heads // c.num_kv_heads, c.head_dim)
        scores = call("einsum", [query, keys], subscripts="blhgd,bhtd->bhlgt")
        scores = call("multiply", scores, constant(c.attention_scales[layer], "float32"))

        query_positions = call("expand_dims", self.position_ids, axis=(1, 3, 4))
        distance = call("subtract", query_positions, call("arange", start=start, end=end))
        mask = call("greater_equal", distance, constant(0, "int64"))
        if window:
            mask = call("logical_and", mask, call("less", distance, constant(window, "int64")))
        scores = call("where", mask, scores, constant(-math.inf, "float32"))
        probabilities = call("nn.softmax", scores)
        output = call("einsum", [probabilities, values], subscripts="bhlgt,bhtd->bhlgd")
        output = call("permute_dims", output, axes=(0, 2, 1, 3, 4))
        return self.emit_reshape(output, c.num_heads * c.head_dim)

    def drop_unused_tokens(self, layer: int, *tensors: Value) -> list[Value]:
        """After the last layer's attention, keep only the tokens whose logits are returned."""
        if layer < self.config.num_layers - 1:
            return list(tensors)
        return [self.call("take", x, self._logits_indices, axis=1) for x in tensors]

    def build_function(self, hidden_states: Operand) -> Function:
        """Apply the LM head to `hidden_states`, and return the function."""
        _, lm_head = self._weights.get_embeddings(self.config)
        logits = self.emit_linear(hidden_states, lm_head.read_transposed())
        self._weights.check_all_used()
        context = Value("context", graph.ShapeType(self._window))
        inputs = self.inputs_embeds, self.position_ids, self._logits_indices, context
        results = graph.TupleValue((logits, *self._updated_caches))
        state = tuple(cache.name for cache in self._caches)
        params = [*inputs, *self._caches]
        return self.function(params, results, state=state, output_names=("logits",))
