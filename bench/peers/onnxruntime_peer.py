"""ONNX Runtime's GroupQueryAttention, whose past and present K/V are one buffer."""

import numpy as np
import onnxruntime
from attention import Problem, Setting, job_of
from onnx import helper

onnxruntime.disable_telemetry_events()

# The type of queries and results, for each type of cache that it has.
FLOATS = {"f32": np.float32, "f16": np.float16, "q8": np.float32, "q4": np.float32}
BITS = {"q8": 8, "q4": 4}
INPUTS = ["query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"]
# The scales follow five inputs that are not used.
SCALE_INPUTS = [""] * 5 + ["k_scale", "v_scale"]
OUTPUTS = ["output", "present_key", "present_value"]


def describe(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)


def open_session(problem, inputs, outputs, bits):
    quantization = {}
    if bits:
        quantization = dict(
            kv_cache_bit_width=bits, k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR"
        )
    node = helper.make_node(
        "GroupQueryAttention",
        INPUTS + (SCALE_INPUTS if bits else []),
        OUTPUTS,
        domain="com.microsoft",
        num_heads=problem.query_heads,
        kv_num_heads=problem.kv_heads,
        **quantization,
    )
    graph = helper.make_graph(
        [node],
        "attention",
        [describe(*each) for each in inputs.items()],
        [describe(*each) for each in outputs.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)


def quantize(array, bits):
    """Symmetric codes with one scale. Those of 4 bits are offset by 8, and packed low first."""
    scale = np.abs(array).max() / (2 ** (bits - 1) - 1)
    codes = np.rint(array / scale).astype(np.int8)
    if bits == 4:
        codes = (codes + 8).astype(np.uint8)
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    return codes, np.array([scale], np.float32)


def inputs_of(problem, dtype):
    rows, count, floats = len(problem.lengths), problem.query_count, FLOATS[dtype]
    inputs = {
        "query": problem.queries.reshape(rows, count, -1).astype(floats),
        "seqlens_k": np.array(problem.lengths, np.int32) - 1,
        "total_sequence_length": np.array([max(problem.lengths)], np.int32),
    }
    # It has one head size, so in MLA the whole key stands in for the value.
    values = problem.keys if problem.is_latent else problem.values
    for name, array in ("key", problem.keys), ("value", values):
        # The operator appends as it attends: each run writes the last tokens again.
        latest = np.stack([array[length - count : length] for length in problem.lengths])
        inputs[name] = latest.reshape(rows, count, -1).astype(floats)
        past = array.swapaxes(0, 1).astype(floats)
        if dtype in BITS:
            past, inputs[f"{name[0]}_scale"] = quantize(past, BITS[dtype])
        inputs[f"past_{name}"] = np.broadcast_to(past, (rows, *past.shape))
    return inputs


def setting(problem, dtype):
    template = inputs_of(problem, dtype)
    layers = []
    for _ in range(problem.layers):
        inputs = {name: array.copy() for name, array in template.items()}
        results = np.empty_like(inputs["query"]), inputs["past_key"], inputs["past_value"]
        layers.append((inputs, dict(zip(OUTPUTS, results))))
    session = open_session(problem, *layers[0], BITS.get(dtype))

    bindings = [session.io_binding() for _ in layers]
    for binding, (inputs, outputs) in zip(bindings, layers):
        for bind, arrays in (binding.bind_input, inputs), (binding.bind_output, outputs):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run(indices):
        for index in indices:
            session.run_with_iobinding(bindings[index])

    def output():
        _, outputs = layers[0]
        return outputs["output"].reshape(problem.queries.shape)[..., : problem.value_dim]

    return Setting(f"int{BITS[dtype]}" if dtype in BITS else dtype, run, output)


def attention(dtypes, **options):
    problem = Problem(**options)
    return job_of(problem, [setting(problem, dtype) for dtype in dtypes if dtype in FLOATS])
