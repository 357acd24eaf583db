"""Checking an ONNX model, and running it in ONNX Runtime."""

import collections

import onnx
import onnxruntime

import rillflow as flow


def runner(program):
    """A function of tensors. The model must pass the checker, with strict shape inference."""
    onnx.checker.check_model(model := program.model_proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(*inputs):
        pairs = zip(session.get_inputs(), inputs, strict=True)
        feed = {one.name: x.detach().numpy().copy() for one, x in pairs}
        return [flow.tensor(x) for x in session.run(None, feed)]

    return run


def operators(program):
    return collections.Counter(node.op_type for node in program.model_proto.graph.node)
