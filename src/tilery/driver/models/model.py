"""A model that was compiled in this process, or found in the cache."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from tilery.base import ArgumentError
from tilery.lower.backend import check_feature, get_backend
from tilery.runtime.artifact import Artifact
from tilery.runtime.model import Model

if TYPE_CHECKING:
    from tilery.driver.inspection.explain import Explanation
    from tilery.driver.inspection.profile import Profile


class CompiledModel(Model):
    """A `Model` that can also be inspected and exported."""

    def __init__(self, artifact: Artifact, precision: str, threads: int) -> None:
        super().__init__(artifact.load_program(threads))
        self._artifact = artifact
        self.target, self.precision = artifact.target, precision

    @property
    def weight_bytes(self) -> int:
        return self._artifact.weights.size

    def explain(self) -> Explanation:
        """Describe the kernels, their fused operators, and the variants chosen and rejected."""
        from tilery.driver.compilation.details import Details
        from tilery.driver.inspection.explain import explain_model

        return explain_model(self, Details.from_bytes(self._artifact.details))

    def profile(self, /, *args: Any, **named: Any) -> Profile:
        """Measure each kernel's time, GFLOP/s and GB/s on these arguments, and the host's peaks."""
        from tilery.driver.inspection.profile import profile_model

        check_feature(self.target, "profile")
        return profile_model(self, self._artifact, self.precision, args, named)

    def source(self, kind: str = "llvm") -> str:
        """Return the generated code as "llvm" or "asm". For a GPU, "asm" is the same as "ptx"."""
        from tilery.codegen.llvm import compile_assembly, link_modules
        from tilery.driver.compilation.details import Details

        if kind not in (kinds := get_backend(self.target.kind).source_kinds):
            expected = " or ".join(map(repr, kinds))
            raise ArgumentError(f"The source for {self.target} is {expected}, not {kind!r}.")
        text = link_modules(Details.from_bytes(self._artifact.details).llvm)
        return text if kind == "llvm" else compile_assembly(text, self.target)

    def export(
        self, path: str | os.PathLike[str], header: str | os.PathLike[str] | None = None
    ) -> None:
        """Write a self-contained shared library for `tilery.load`, and optionally a C `header`."""
        from tilery.driver.exporting.shared_library import export_library

        check_feature(self.target, "export")
        export_library(self._artifact, path, header)
