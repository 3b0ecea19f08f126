"""ONNX's standard backend interface. This module is the backend, as `onnx.backend.test` expects."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tilery.base import ArgumentError, TileryError
from tilery.driver.compiler import compile
from tilery.driver.models.model import CompiledModel
from tilery.frontends.onnx import NeedsInputs, import_onnx


class TileryRep(BackendRep):
    """A prepared model. `model` is the result of `tilery.compile`."""

    def __init__(self, model: CompiledModel) -> None:
        self.model = model
        names = [output.name for output in model.outputs]
        self._outputs: Callable[..., tuple[Any, ...]] = namedtupledict("Outputs", names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`: a dict, a list in the model's order, or the only array."""
        if kwargs:
            raise ArgumentError(f"run takes no options, but got {', '.join(kwargs)}.")
        if isinstance(inputs, Mapping):
            results = self.model(**{name: np.asarray(x) for name, x in inputs.items()})
        else:
            arrays = inputs if isinstance(inputs, Sequence) else [inputs]
            results = self.model(*map(np.asarray, arrays))
        return self._outputs(*results if isinstance(results, tuple) else [results])


class TileryBackend(Backend):
    """Keyword arguments are those of `tilery.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            import_onnx(model, kwargs.get("shapes"))
        except NeedsInputs:
            pass
        except TileryError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> TileryRep:
        if not cls.supports_device(device):
            raise ArgumentError(f"device must be 'CPU', not {device!r}.")
        for name in ("rtol", "atol"):  # ONNX's test runner passes its own tolerances on.
            kwargs.pop(name, None)
        return TileryRep(compile(model, **kwargs))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node in the opset `opset_version`, by default the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise ArgumentError(f"The node has {len(names)} inputs, but got {len(inputs)}.")
        pairs = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs)
        arrays = {name: np.asarray(x) for name, x in pairs}
        input_infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], "node", input_infos, outputs)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = TileryBackend.is_compatible
prepare = TileryBackend.prepare
run_model = TileryBackend.run_model
run_node = TileryBackend.run_node
supports_device = TileryBackend.supports_device
