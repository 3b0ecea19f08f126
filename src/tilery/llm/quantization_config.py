"""Parsing the `quantization_config` of a config.json."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilery.llm.config import Settings


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint's projections are stored. A `group_size` of None spans all inputs."""

    method: str
    bits: int
    group_size: int | None
    has_zero_points: bool = True
    #: GPTQ's first format stores each zero point minus 1.
    zero_point_offset: int = 0
    #: Whether each module must have the tensor that maps its inputs to groups.
    has_g_idx: bool = False


def parse_quantization(settings: Settings) -> Quantization:
    s = settings.get_section("quantization_config")
    return _PARSERS[s.get_choice("quant_method", _PARSERS)](s)


def _parse_awq(s: Settings) -> Quantization:
    _check_values(s, zero_point=True)
    if s.get("backend") == "llm-awq":  # It implies another layout, whatever the format is.
        s.reject_setting("backend", "is not supported")
    _get_format(s, ("version", "format"), ("gemm",))
    return Quantization("awq", _get_bits(s, "bits", (4,), 4), _get_group_size(s))


def _parse_gptq(s: Settings) -> Quantization:
    _check_values(s, dynamic=None, lm_head=False, pack_dtype="int32", is_marlin_format=False)
    is_v1 = _get_format(s, ("checkpoint_format", "format"), ("gptq", "gptq_v2")) == "gptq"
    bits, group_size = _get_bits(s, "bits", (2, 3, 4, 8)), _get_group_size(s)
    has_g_idx = s.get_bool("desc_act") and group_size is not None
    return Quantization("gptq", bits, group_size, True, int(is_v1), has_g_idx)


def _parse_compressed_tensors(s: Settings) -> Quantization:
    s.get_choice("format", ["pack-quantized"])
    _check_values(s, kv_cache_scheme=None, transform_config=None)
    s.get_section("sparsity_config").get_choice("format", ["dense"], "dense")
    groups = s.get_section("config_groups")
    schemes = {_parse_scheme(groups.get_section(name)) for name in groups.values}
    if len(schemes) != 1:
        s.reject_setting("config_groups", "is not supported: it must have one weight scheme")
    return schemes.pop()


def _parse_scheme(group: Settings) -> Quantization:
    _check_values(group, input_activations=None, output_activations=None, format="pack-quantized")
    s = group.get_section("weights")
    _check_values(s, type="int", dynamic=False)
    default_strategy = "group" if s.get("group_size", -1) != -1 else None
    is_grouped = s.get_choice("strategy", ("group", "channel"), default_strategy) == "group"
    return Quantization(
        "compressed-tensors",
        # The releases of compressed-tensors differ in how they pack other widths.
        _get_bits(s, "num_bits", (2, 4, 8), 8),
        s.get_size("group_size") if is_grouped else None,
        has_zero_points=not s.get_bool("symmetric", True),
        has_g_idx=is_grouped and s.get("actorder") in ("group", "dynamic"),
    )


def _check_values(s: Settings, **expected_values: Any) -> None:
    """Reject settings that differ from `expected_values`. An empty object counts as absent."""
    for name, expected in expected_values.items():
        if s.get(name) not in (None, {}, expected):
            s.reject_setting(name, "is not supported")


def _get_format(s: Settings, aliases: tuple[str, ...], choices: tuple[str, ...]) -> str:
    """Return the first of `aliases` that is set, in lowercase, or else the first of `choices`."""
    name = next(filter(s.get, aliases), aliases[0])
    if (value := str(s.get(name, choices[0])).lower()) not in choices:
        s.reject_setting(name, f"is not supported. Supported: {', '.join(choices)}")
    return value


def _get_bits(s: Settings, name: str, choices: tuple[int, ...], default: int | None = None) -> int:
    if (bits := s.get_size(name, default)) not in choices:
        s.reject_setting(name, f"is not supported. Supported: {', '.join(map(str, choices))}")
    return bits


def _get_group_size(s: Settings) -> int | None:
    return None if s.get("group_size") == -1 else s.get_size("group_size", 128)


_PARSERS = {"awq": _parse_awq, "gptq": _parse_gptq, "compressed-tensors": _parse_compressed_tensors}
