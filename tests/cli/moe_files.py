"""Writes the inputs of `symfuse moe`, and works out its outputs with NumPy."""

from dataclasses import dataclass

import numpy as np
from raw import DTYPES, load, rounded


@dataclass
class MoeCase:
    pes: int = 2
    tokens: int = 5
    hidden: int = 45
    intermediate: int = 19
    experts: int = 2
    top_k: int = 3
    data_type: int = 2
    trans_b: int = 0
    weight_nz: int = 1

    def __post_init__(self):
        self.kind = ["fp16", "bf16", "fp16", "bf16", "fp32"][self.data_type]
        self.int8 = self.data_type in (2, 3)
        random = np.random.default_rng(7)
        self.x = rounded(random.normal(size=(self.pes, self.tokens, self.hidden)), self.kind)
        self.ids = random.integers(-1, self.pes * self.experts, (self.pes, self.tokens, self.top_k), np.int32)
        self.probs = rounded(random.normal(size=(self.tokens, self.top_k)), "fp32")
        self.matrices, self.scales = [], []
        for rows, columns in [(self.hidden, 2 * self.intermediate), (self.intermediate, self.hidden)]:
            shape = (self.pes * self.experts, rows, columns)
            floats = (random.normal(size=shape) / rows**0.5).astype(DTYPES[self.kind])
            self.matrices.append(random.integers(-128, 128, shape, np.int8) if self.int8 else floats)
            self.scales.append(rounded(random.normal(size=(shape[0], columns)) / 400, "fp32"))

    def flags(self):
        return (
            f"moe --pes {self.pes} -M {self.tokens} -K {self.hidden} -N {2 * self.intermediate} --top-k {self.top_k} "
            f"--experts-per-pe {self.experts} --data-type {self.data_type} --trans-b {self.trans_b} "
            f"--weight-nz {self.weight_nz} --repeat 1"
        ).split()

    def path(self, folder, stem):
        numbers = [self.data_type, 1, self.tokens, self.hidden, 2 * self.intermediate, self.experts, self.pes, 1]
        return folder / f"{stem}_{'_'.join(map(str, numbers))}.bin"

    def stored(self, matrix):
        matrix = matrix.T if self.trans_b else matrix
        if not self.weight_nz:
            return matrix.tobytes()
        width = 32 if self.int8 else 16
        padded = np.zeros((-(-matrix.shape[0] // 16) * 16, -(-matrix.shape[1] // width) * width), matrix.dtype)
        padded[: matrix.shape[0], : matrix.shape[1]] = matrix
        return b"".join(padded[:, first : first + width].tobytes() for first in range(0, padded.shape[1], width))

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        self.probs.tofile(self.path(folder, "probs"))
        for pe in range(self.pes):
            mine = slice(pe * self.experts, (pe + 1) * self.experts)
            self.x[pe].astype(DTYPES[self.kind]).tofile(self.path(folder, f"matrix_a_{pe}"))
            self.ids[pe].tofile(self.path(folder, f"expert_idx_{pe}"))
            for which in (1, 2):
                data = b"".join(self.stored(matrix) for matrix in self.matrices[which - 1][mine])
                self.path(folder, f"matrix_b{which}_{pe}").write_bytes(data)
                scales = self.scales[which - 1][mine]
                if self.int8:
                    wide = scales.view(np.uint32).astype(np.uint64) if self.data_type == 2 else scales
                    wide.tofile(self.path(folder, f"matrix_dequant_scale{which}_{pe}"))

    def project(self, row, which, expert):
        matrix = self.matrices[which][expert].astype(np.float64)
        if not self.int8:
            return rounded(row, self.kind) @ matrix
        row = row.astype(np.float32)
        scale = np.abs(row).max() / np.float32(127) or np.float32(1)
        result = (np.rint(row / scale) @ matrix).astype(np.float32) * self.scales[which][expert]
        if which == 0:
            fraction, exponent = np.frexp(result)
            result = np.ldexp(np.rint(fraction * 2048), exponent - 11)
        return result * scale

    def expected(self):
        out = np.zeros_like(self.x)
        for pe, token, slot in zip(*np.nonzero(self.ids >= 0), strict=True):
            expert = self.ids[pe, token, slot]
            gate, up = self.project(self.x[pe, token], 0, expert).astype(np.float64).reshape(2, -1)
            result = self.project(gate / (1 + np.exp(-gate)) * up, 1, expert)
            out[pe, token] += self.probs[token, slot] * rounded(result, self.kind)
        return rounded(out, self.kind)

    def outputs(self, folder):
        return np.stack([load(folder / f"output_{pe}.bin", self.kind) for pe in range(self.pes)]).reshape(self.x.shape)
