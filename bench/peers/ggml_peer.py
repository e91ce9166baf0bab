"""ggml's flash attention, and its plain attention from two matrix products."""

import ctypes
from functools import partial

import numpy as np
from attention import Problem, Setting, fastest, job_of
from ggml_api import Arena, cpu_backends, ggml, type_id

TYPES = {"f32": "f32", "f16": "f16", "bf16": "bf16", "q8": "q8_0", "q4": "q4_0"}
METHODS = ["flash, token-major", "flash, head-major", "plain"]
# Address space: only what tensors use is ever touched. NumPy asks for huge pages, as we do.
ARENA_BYTES = 2**30
BACKENDS = cpu_backends()


class Graphs:
    """A graph for each layer, in which each row is attended at its own length."""

    def __init__(self, problem, type_name, method, regrouped):
        self.problem, self.type_name, self.method = problem, type_name, method
        self.arena = np.empty(ARENA_BYTES, np.uint8)
        self.context = ggml.init(Arena(ARENA_BYTES, self.arena.ctypes.data, False))
        self.encoded = {}
        heads = problem.kv_heads if regrouped else problem.query_heads
        self.queries = problem.queries.transpose(0, 2, 1, 3).reshape(
            len(problem.lengths), heads, -1, problem.head_dim
        )
        self.graphs, self.results = [], []
        for _ in range(problem.layers):
            self.graphs.append(ggml.new_graph(self.context))
            self.results.append([self.attend(*row) for row in zip(self.queries, problem.lengths)])
            for result in self.results[-1]:
                ggml.build_forward_expand(self.graphs[-1], result)

    def tensor(self, array, type_name, key=None):
        """`array` has three axes. Tensors with one `key` are converted once, and then copied."""
        kind = type_id(type_name)
        outer, middle, inner = array.shape
        tensor = ggml.new_tensor_3d(self.context, kind, inner, middle, outer)
        data = ggml.get_data(tensor)
        if key in self.encoded:
            ctypes.memmove(data, *self.encoded[key])
            return tensor
        floats = np.ascontiguousarray(array, np.float32)
        size = ggml.quantize_chunk(kind, floats.ctypes.data, data, 0, outer * middle, inner, None)
        if key is not None:
            self.encoded[key] = data, size
        return tensor

    def cached(self, name, length):
        """A function that views the leading values of each head of new keys or values."""
        array = getattr(self.problem, name)[:length]
        _, heads, dim = array.shape
        head_bytes = ggml.row_size(type_id(self.type_name), dim)
        strides = heads * head_bytes, head_bytes
        if self.method != "flash, token-major":
            array, strides = array.transpose(1, 0, 2), (head_bytes, length * head_bytes)
        tensor = self.tensor(array, self.type_name, (name, length))
        return lambda size: ggml.view_3d(self.context, tensor, size, length, heads, *strides, 0)

    def mask(self, length):
        count = self.problem.query_count
        if count == 1:
            return None
        future = np.triu(np.full((count, length), -np.inf), length - count + 1)
        return self.tensor(future[None], "f16")

    def attend(self, queries, length):
        problem, context = self.problem, self.context
        query, mask = self.tensor(queries, "f32"), self.mask(length)
        view_keys = self.cached("keys", length)
        keys = view_keys(problem.head_dim)
        if self.method == "plain":
            transposed = problem.values[:length].transpose(1, 2, 0)
            values = self.tensor(transposed, self.type_name, ("values", length))
            scores = ggml.mul_mat(context, keys, query)
            weights = ggml.soft_max_ext_inplace(context, scores, mask, problem.scale, 0)
            return ggml.mul_mat(context, values, weights)
        view_values = view_keys if problem.is_latent else self.cached("values", length)
        values = view_values(problem.value_dim)
        return ggml.flash_attn_ext(context, query, keys, values, mask, problem.scale, 0, 0)

    def run(self, backend, layers):
        for layer in layers:
            if ggml.backend_graph_compute(backend, self.graphs[layer]) != 0:
                raise RuntimeError("ggml could not compute the graph")

    def output(self):
        problem = self.problem
        _, heads, count, _ = self.queries.shape
        rows = []
        for result in self.results[0]:
            data = ctypes.string_at(ggml.get_data(result), heads * count * problem.value_dim * 4)
            row = np.frombuffer(data, np.float32)
            if self.method != "plain":
                row = row.reshape(count, heads, -1).swapaxes(0, 1)
            rows.append(row.reshape(problem.query_heads, problem.query_count, -1).swapaxes(0, 1))
        return np.stack(rows)


def settings_of(problem, dtype, method, regrouped):
    """One set of graphs, run by each build."""
    graphs = Graphs(problem, TYPES[dtype], method, regrouped)
    return [
        Setting(f"{TYPES[dtype]}, {method}, {build}", partial(graphs.run, backend), graphs.output)
        for build, backend in BACKENDS.items()
    ]


def attention(dtypes, regrouped=False, **options):
    """`regrouped` presents the query heads of one KV head as several queries of one head."""
    if not BACKENDS:
        return None
    problem = Problem(**options)
    families = [
        settings_of(problem, dtype, method, regrouped)
        for dtype in dtypes
        for method in METHODS
        # Plain attention keeps V transposed, and no token can be appended to that once quantized.
        if not (method == "plain" and dtype.startswith("q"))
    ]
    if problem.query_count > 1:
        # Every pair would take minutes, so the build that ggml prefers picks the graphs.
        winner = fastest(problem, [family[0] for family in families])
        families = [family for family in families if family[0] is winner]
    return job_of(problem, [setting for family in families for setting in family])
