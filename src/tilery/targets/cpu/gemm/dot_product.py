"""The 8-bit dot-product instructions of x86 and Arm. Operands are vectors of 32-bit words."""

from __future__ import annotations

from tilery.base import INT32, Target
from tilery.ir import Expr
from tilery.script import tirx as T
from tilery.targets.cpu.native import has_assembler

_PMADDUBSW = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def has_int8_dot_product(target: Target) -> bool:
    """Return whether `target` has `dot_quads`, or at least `dot_byte_pairs`."""
    if not target.is_x86:
        return "dotprod" in target.features
    return ("avx512bw" if target.vector_bits == 512 else "avx2") in target.features


def has_quad_dot_product(target: Target) -> bool:
    feature = {128: "dotprod", 256: "avxvnni", 512: "avx512vnni"}[target.vector_bits]
    return feature in target.features


def dot_quads(target: Target, a: Expr, b: Expr, sums: Expr) -> Expr:
    """Add 4 byte products to each of `sums`. `b` is signed, and `a` is unsigned only on x86."""
    name = "aarch64.neon.sdot.v4i32.v16i8"
    if target.is_x86:
        name = f"x86.avx512.vpdpbusd.{32 * sums.dtype.lanes}"
    operands = T.reinterpret("uint8" if target.is_x86 else "int8", a), T.reinterpret("int8", b)
    return T.call_llvm_intrin(sums.dtype, f"llvm.{name}", sums, *operands)


def multiply_matrices(a: Expr, b: Expr, sums: Expr) -> Expr:
    """Add `a @ b.T` to the 2 × 2 `sums`, for 2 × 8 signed bytes each: Arm's `smmla`."""
    operands = (T.reinterpret("int8", x) for x in (a, b))
    return T.call_llvm_intrin(sums.dtype, "llvm.aarch64.neon.smmla.v4i32.v16i8", sums, *operands)


def dot_byte_pairs(unsigned: Expr, signed: Expr) -> Expr:
    """Return the int16 sums of 2 byte products each, which saturate: x86's `vpmaddubsw`."""
    operands = T.reinterpret("uint8", unsigned), T.reinterpret("int8", signed)
    lanes = operands[0].dtype.lanes
    name = f"llvm.x86.{_PMADDUBSW[lanes // 4]}"
    return T.call_llvm_intrin(f"int16x{lanes // 2}", name, *operands)


def dot_int16_pairs(a: Expr, b: Expr) -> Expr:
    """Return the int32 sums of 2 products of int16 each: x86's `vpmaddwd`."""
    operands = T.reinterpret("int16", a), T.reinterpret("int16", b)
    lanes = operands[0].dtype.lanes // 2
    return T.call_llvm_intrin(INT32.with_lanes(lanes), f"llvm.x86.{_PMADDWD[lanes]}", *operands)


def pin_register(target: Target, vector: Expr) -> Expr:
    """Keep LLVM from reassociating a sum, or from moving loads above it, and then spilling."""
    if not has_assembler(target):
        return vector
    register_class = "v" if target.is_x86 else "w"
    return T.inline_asm(vector.dtype, "", f"={register_class},0,~{{memory}}", vector)
