"""The five kernels of the tuning benchmark, as script that both Tilery and Apache TVM parse."""

_HEADER = "@T.prim_func(s_tir=True)\ndef main("

KERNELS = {
    "matmul": _HEADER
    + """A: T.Buffer((128, 768), "float32"), B: T.Buffer((768, 768), "float32"),
         C: T.Buffer((128, 768), "float32")):
    for i, j, k in T.grid(128, 768, 768):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = T.float32(0)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
""",
    "batched matmul": _HEADER
    + """A: T.Buffer((12, 128, 64), "float32"), B: T.Buffer((12, 128, 64), "float32"),
         C: T.Buffer((12, 128, 128), "float32")):
    for h, i, j, k in T.grid(12, 128, 128, 64):
        with T.sblock("C"):
            vh, vi, vj, vk = T.axis.remap("SSSR", [h, i, j, k])
            with T.init():
                C[vh, vi, vj] = T.float32(0)
            C[vh, vi, vj] = C[vh, vi, vj] + A[vh, vi, vk] * B[vh, vj, vk]
""",
    "convolution": _HEADER
    + """A: T.Buffer((28, 28, 64), "float32"), W: T.Buffer((3, 3, 64, 64), "float32"),
         C: T.Buffer((28, 28, 64), "float32")):
    P = T.sblock_alloc_buffer((30, 30, 64), "float32")
    for y, x, c in T.grid(30, 30, 64):
        with T.sblock("P"):
            vy, vx, vc = T.axis.remap("SSS", [y, x, c])
            P[vy, vx, vc] = T.if_then_else(
                1 <= vy and vy < 29 and 1 <= vx and vx < 29, A[vy - 1, vx - 1, vc], T.float32(0)
            )
    for y, x, f, r, s, c in T.grid(28, 28, 64, 3, 3, 64):
        with T.sblock("C"):
            vy, vx, vf, vr, vs, vc = T.axis.remap("SSSRRR", [y, x, f, r, s, c])
            with T.init():
                C[vy, vx, vf] = T.float32(0)
            C[vy, vx, vf] = C[vy, vx, vf] + P[vy + vr, vx + vs, vc] * W[vr, vs, vc, vf]
""",
    "stencil": _HEADER
    + """A: T.Buffer((516, 1028), "float32"), C: T.Buffer((512, 1024), "float32")):
    X = T.sblock_alloc_buffer((516, 1024), "float32")
    for i, j in T.grid(516, 1024):
        with T.sblock("X"):
            y, x = T.axis.remap("SS", [i, j])
            X[y, x] = A[y, x] + A[y, x + 1] + A[y, x + 2] + A[y, x + 3] + A[y, x + 4]
    for i, j in T.grid(512, 1024):
        with T.sblock("C"):
            y, x = T.axis.remap("SS", [i, j])
            C[y, x] = (X[y, x] + X[y + 1, x] + X[y + 2, x] + X[y + 3, x] + X[y + 4, x]) * 0.04
""",
    "fused reduction": _HEADER
    + """A: T.Buffer((256, 1024), "float32"), B: T.Buffer((256, 1024), "float32"),
         C: T.Buffer((256, 1024), "float32")):
    X = T.sblock_alloc_buffer((256, 1024), "float32")
    S = T.sblock_alloc_buffer((256,), "float32")
    for i, j in T.grid(256, 1024):
        with T.sblock("X"):
            vi, vj = T.axis.remap("SS", [i, j])
            X[vi, vj] = A[vi, vj] + B[vi, vj]
    for i, j in T.grid(256, 1024):
        with T.sblock("S"):
            vi, vj = T.axis.remap("SR", [i, j])
            with T.init():
                S[vi] = T.float32(0)
            S[vi] = S[vi] + X[vi, vj] * X[vi, vj]
    for i, j in T.grid(256, 1024):
        with T.sblock("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = X[vi, vj] * (T.float32(1) / T.sqrt(S[vi] * 0.001 + T.float32(1e-6)))
""",
}
