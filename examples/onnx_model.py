"""Audit a model in ONNX Runtime. Requires onnx and onnxruntime."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from blackbox_audit import audit
from blackbox_audit.data.sample import load_sample

dataset = load_sample()


def build_linear_model() -> bytes:
    """Serialize a least-squares classifier. For your own model, pass its .onnx path to InferenceSession."""
    pixels = dataset.train_images.flatten(1).numpy() / 255
    weights = np.linalg.solve(pixels.T @ pixels + 100 * np.eye(784), pixels.T @ np.eye(10)[dataset.train_labels])
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["images"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["scores"])],
        "linear",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 1, 28, 28])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(weights.astype(np.float32), "w")],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


session = onnxruntime.InferenceSession(build_linear_model())


def predict_labels(images: Tensor) -> np.ndarray:
    (scores,) = session.run(None, {"images": images.numpy()})
    return scores.argmax(1)


if __name__ == "__main__":
    print(
        audit(
            predict_labels,
            dataset.train_images,
            dataset.test_images,
            dataset.test_labels,
            eps=0.1,
            attacks=["transfer"],
        )
    )
