"""The few functions of ggml that the benchmark calls, from the libraries in GGML_DIRECTORY."""

import os
from ctypes import CDLL, Structure, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

DIRECTORY = Path(os.environ["GGML_DIRECTORY"])


class Arena(Structure):
    _fields_ = [("bytes", c_size_t), ("address", c_void_p), ("headers_only", c_bool)]


def bind(path, **prototypes):
    """Each prototype lists the result and then the arguments of ggml_<name>."""
    library = CDLL(str(path))
    functions = SimpleNamespace()
    for name, (result, *arguments) in prototypes.items():
        function = getattr(library, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
        setattr(functions, name, function)
    return functions


pointer = c_void_p
ggml = bind(
    DIRECTORY / "libggml-base.so",
    init=[pointer, Arena],
    type_name=[c_char_p, c_int],
    row_size=[c_size_t, c_int, c_int64],
    new_tensor_3d=[pointer, pointer, c_int, c_int64, c_int64, c_int64],
    get_data=[pointer, pointer],
    quantize_chunk=[c_size_t, c_int, pointer, pointer, c_int64, c_int64, c_int64, pointer],
    view_3d=[pointer, pointer, pointer, *[c_int64] * 3, *[c_size_t] * 3],
    flash_attn_ext=[pointer, *[pointer] * 5, c_float, c_float, c_float],
    mul_mat=[pointer, pointer, pointer, pointer],
    soft_max_ext_inplace=[pointer, pointer, pointer, pointer, c_float, c_float],
    new_graph=[pointer, pointer],
    build_forward_expand=[None, pointer, pointer],
    backend_graph_compute=[c_int, pointer, pointer],
)


def type_id(name):
    return next(each for each in range(31) if ggml.type_name(each) == name.encode())


def cpu_backends():
    """A one-thread backend of each AVX2 or NEON build that runs here, ggml's own choice first."""
    paths = DIRECTORY.glob("libggml-cpu-*.so")
    scores = {path: bind(path, backend_score=[c_int]).backend_score() for path in paths}
    backends = {}
    for path in sorted(filter(scores.get, scores), key=scores.get, reverse=True):
        build = bind(
            path,
            cpu_has_avx2=[c_int],
            cpu_has_neon=[c_int],
            backend_cpu_init=[pointer],
            backend_cpu_set_n_threads=[None, pointer, c_int],
        )
        if build.cpu_has_avx2() or build.cpu_has_neon():
            backend = build.backend_cpu_init()
            build.backend_cpu_set_n_threads(backend, 1)
            backends[path.stem.removeprefix("libggml-cpu-")] = backend
    return backends
