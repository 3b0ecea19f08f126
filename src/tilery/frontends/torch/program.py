"""Importing an exported program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from tilery.base import IRError, TileryError
from tilery.frontends.common import get_shape, is_tensor
from tilery.frontends.torch.decompositions import decompose_program
from tilery.frontends.torch.importer import TRACED_TYPES, Importer, UnsupportedError, as_array
from tilery.frontends.torch.sizes import parse_guard
from tilery.graph import Constant
from tilery.ir import Expr, IRModule
from tilery.passes.specialization import specialize_shapes

_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


@dataclass(frozen=True)
class Fixed:
    """A non-tensor argument or result, which `torch.export` specialized to `value`."""

    value: Any


@dataclass(frozen=True)
class Convention:
    """How the program's arguments and results map to the flat ones of its graph function.

    The function takes the user's tensors and then `state`. It returns the user's results, and
    then a new value for each input in `updated`.
    """

    #: The arguments of `forward` in order, each with its structure.
    arguments: dict[str, pytree.TreeSpec]
    #: For each leaf of the arguments, the name of its parameter.
    inputs: list[str | Fixed]
    #: The initial value of each buffer that the program mutates, by the name of its parameter.
    state: dict[str, torch.Tensor]
    structure: pytree.TreeSpec
    #: For each leaf of the results: whether it is a tensor, and not a number.
    outputs: list[bool | Fixed]
    updated: list[str]


def import_program(program: ExportedProgram, shapes: Mapping[str, Any] | None = None) -> IRModule:
    """Return `program` as a module with one graph function, whose inputs and outputs are flat."""
    module, _ = import_with_convention(program)
    return specialize_shapes(module, shapes) if shapes else module


def import_with_convention(program: ExportedProgram) -> tuple[IRModule, Convention]:
    """Return the module of `program`, and its calling convention.

    Most programs convert directly. Functionalization and decomposition take seconds, so they run
    only after a failure.
    """
    current, rejected = program, set[Any]()
    while True:
        try:
            return _convert_program(current, program._guards_code)
        except UnsupportedError as error:
            targets = {node.target for node in error.reasons}
            if targets <= rejected:
                raise
            rejected |= targets
            try:
                current = decompose_program(program, rejected)
            except Exception as cause:
                first_line = str(cause).strip().partition("\n")[0]
                detail = f"Decomposing the program failed: {type(cause).__name__}: {first_line}"
                raise UnsupportedError(error.reasons, detail) from cause


def _convert_program(program: ExportedProgram, guards: list[str]) -> tuple[IRModule, Convention]:
    signature, importer = program.graph_signature, Importer()
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), signature.input_specs))
    weights = program.state_dict | program.constants
    mutated = [spec.target for spec in signature.output_specs if spec.kind in _MUTATIONS]
    values: dict[str, Any] = {}
    examples: dict[str, Any] = {}
    inputs: list[str | Fixed] = []
    state: dict[str, torch.Tensor] = {}
    parameter_names: dict[str | None, str] = {}
    for node, spec in specs.items():
        parameter_names[spec.target or node.name] = node.name
        if spec.kind is InputKind.USER_INPUT:
            example = spec.arg.value if isinstance(spec.arg, ConstantArgument) else node.meta["val"]
            if isinstance(example, TRACED_TYPES):
                examples[node.name] = example
            else:
                values[node.name] = example
            inputs.append(node.name if node.name in examples else Fixed(example))
        elif spec.kind is InputKind.TOKEN:  # It orders effects, which are rejected by name.
            values[node.name] = None
        elif not isinstance(tensor := weights.get(spec.target), torch.Tensor):
            raise IRError(f"The program's input {node.name!r} is a {spec.kind.name.lower()}.")
        elif spec.target in mutated:
            state[node.name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        else:
            values[node.name] = _convert_weight(tensor, spec.target)
    examples |= state
    values |= dict(zip(examples, importer.add_parameters(examples)))

    arguments = _get_argument_specs(program)
    leaves = [item.value if isinstance(item, Fixed) else values[item] for item in inputs]
    _assert_ranges(importer, program.range_constraints)
    sources = _collect_guard_sources(program, list(arguments), leaves) if guards else {}
    for code in guards:
        if not any(word in code for word in (".stride()", ".storage_offset()")):
            message = f"The program was exported for inputs with {code}."
            importer.add_assertion(parse_guard(code, sources), message)

    results = importer.convert_graph(program.graph_module, [values[node.name] for node in specs])
    if importer.failures:
        raise UnsupportedError(importer.failures)
    named: dict[str, Any] = {}
    outputs: list[bool | Fixed] = []
    pairs = list(zip(signature.output_specs, results))
    user_outputs = [(spec, x) for spec, x in pairs if spec.kind not in _MUTATIONS]
    updates = {parameter_names[spec.target]: x for spec, x in pairs if spec.kind in _MUTATIONS}
    structure = program.call_spec.out_spec
    for name, (spec, result) in zip(_get_output_names(structure), user_outputs, strict=True):
        if is_tensor(result) or isinstance(result, Expr):
            named[name] = result
            outputs.append(isinstance(spec.arg, TensorArgument))
        else:
            outputs.append(Fixed(result))
    module = importer.build_module(named | {f"new_{name}": x for name, x in updates.items()})
    return module, Convention(arguments, inputs, state, structure, outputs, list(updates))


def _convert_weight(tensor: torch.Tensor, name: str | None) -> Constant:
    try:
        return Constant(as_array(tensor))
    except TileryError as error:
        raise IRError(f"Weight {name!r}: {error}") from None


def _get_argument_specs(program: ExportedProgram) -> dict[str, pytree.TreeSpec]:
    by_position, by_name = program.call_spec.in_spec.children()
    signature = program.module_call_graph[0].signature
    count = by_position.num_children
    names = (signature and signature.forward_arg_names) or [f"arg{i}" for i in range(count)]
    specs = [*by_position.children(), *by_name.children()]
    return dict(zip([*names[:count], *by_name.context], specs, strict=True))


def _assert_ranges(importer: Importer, ranges: Mapping[Any, Any]) -> None:
    """Assert `ranges`, except a lower bound of 2, which PyTorch assumes but does not enforce."""
    for term, bounds in ranges.items():
        if not importer.sizes.find_unbound(term) and term.is_Symbol:
            size = importer.sizes.convert_term(term)
            start = f"The program was exported for {size.script()}"
            if bounds.lower > 2:
                importer.add_assertion(size >= int(bounds.lower), f"{start} ≥ {bounds.lower}.")
            if bounds.upper < 2**62:
                importer.add_assertion(size <= int(bounds.upper), f"{start} ≤ {bounds.upper}.")


def _collect_guard_sources(
    program: ExportedProgram, names: list[str], leaves: list[Any]
) -> dict[str, Expr]:
    """Return the sizes of the inputs, under each name that a guard may use for them."""
    args, named = program.call_spec.in_spec.unflatten(range(len(leaves)))
    roots = {"flat_args": {i: i for i in range(len(leaves))}, "args": dict(enumerate(args))}
    roots |= {"kwargs": named} | dict(zip(names, [*args, *named.values()]))
    for name, arg in zip(names, args):  # `*rest` yields the names rest_0, rest_1 and so on.
        group, _, suffix = name.rpartition("_")
        if suffix.isdigit() and group not in names:
            roots.setdefault(group, {})[int(suffix)] = arg
    sources: dict[str, Expr] = {}
    for path, index in pytree.tree_leaves_with_path(roots):
        source, leaf = f"L{pytree.keystr(path)}", leaves[index]
        if is_tensor(leaf):
            sources |= {f"{source}.size()[{a}]": size for a, size in enumerate(get_shape(leaf))}
        elif isinstance(leaf, Expr):
            sources[source] = leaf
    return sources


def _get_output_names(structure: pytree.TreeSpec) -> list[str]:
    """Return a name for each leaf from its key path, such as "logits" or "output_0"."""
    names: list[str] = []

    def collect_names(spec: pytree.TreeSpec, prefix: str) -> None:
        if spec.is_leaf():
            names.append(prefix or "output")
        keys = spec.context if isinstance(spec.context, list) else []
        has_keys = len(keys) == spec.num_children and all(isinstance(key, str) for key in keys)
        for index, child in enumerate(spec.children()):
            suffix = keys[index] if has_keys else index if prefix else f"output_{index}"
            collect_names(child, f"{prefix}_{suffix}" if prefix else str(suffix))

    collect_names(structure, "")
    return names if len(set(names)) == len(names) else [f"output_{i}" for i in range(len(names))]
