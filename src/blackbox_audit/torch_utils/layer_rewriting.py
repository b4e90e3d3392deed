"""In-place rewrites that make a private copy of a model faster on a CPU, without writing to its parameters."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.utils import fuse_conv_bn_weights

from blackbox_audit.torch_utils.layers import FastConv2d, InPlaceReLU6, TieStableMaxPool2d
from blackbox_audit.torch_utils.model_outputs import extract_scores

# Layers are matched by exact type, because a subclass may compute a different function.
_CONVOLUTION_TYPES = nn.Conv2d, FastConv2d
# The backward pass of these layers does not read their output, so an activation may overwrite it.
_OVERWRITABLE_TYPES = *_CONVOLUTION_TYPES, nn.Linear, nn.BatchNorm2d


@dataclass(frozen=True)
class _Dataflow:
    producers: dict[nn.Module, list[nn.Module | None]]
    """For each call of a layer, the layer whose output it alone consumes, or None."""
    last_feature_layer: nn.Module | None
    """The last layer that is called once and returns a feature map (N, C, H, W)."""
    overwritten_layers: set[nn.Module]
    """The layers whose output a later operation modifies in place."""

    def get_single_producer(self, layer: nn.Module) -> nn.Module | None:
        """Return the producer of `layer`'s input if both layers are called exactly once."""
        producer, *other_producers = self.producers[layer]
        return producer if producer is not None and not other_producers and len(self.producers[producer]) == 1 else None


def rewrite_layers(model: nn.Module, probe_images: Tensor) -> list[FastConv2d]:
    """Rewrite the submodules of the frozen `model`, and return the convolutions that were replaced.

    The dataflow is observed on `probe_images` and omits non-differentiable uses, so the caller must verify the result.
    """
    dataflow = _trace_dataflow(model, probe_images)
    replacements: dict[nn.Module, nn.Module] = {}
    for layer, producers in dataflow.producers.items():
        producer = dataflow.get_single_producer(layer)
        may_overwrite_input = all(type(source) in _OVERWRITABLE_TYPES for source in producers)
        if type(layer) is nn.ReLU and may_overwrite_input:
            layer.inplace = True
        elif type(layer) is nn.ReLU6 and may_overwrite_input and layer not in dataflow.overwritten_layers:
            replacements[layer] = InPlaceReLU6()
        elif type(layer) is nn.BatchNorm2d and layer.running_mean is not None and type(producer) in _CONVOLUTION_TYPES:
            assert isinstance(producer, nn.Conv2d)
            _fold_batch_norm(producer, layer)
            replacements[layer] = nn.Identity()
        elif type(layer) is nn.MaxPool2d and not layer.return_indices:
            replacements[layer] = TieStableMaxPool2d(
                layer.kernel_size, layer.stride, layer.padding, layer.dilation, ceil_mode=layer.ceil_mode
            )
            if type(producer) is nn.ReLU:  # ReLU commutes with max pooling, whose output is smaller
                replacements[producer] = nn.Identity()
                replacements[layer] = nn.Sequential(replacements[layer], nn.ReLU(inplace=True))
    convolutions: dict[nn.Module, FastConv2d] = {
        layer: _convert_convolution(layer) for layer in dataflow.producers if type(layer) is nn.Conv2d
    }
    replacements.update(convolutions)
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in replacements:
            model.set_submodule(name, replacements[layer].eval())
    if (last_layer := dataflow.last_feature_layer) is not None:
        # Many models flatten with view(), which rejects a channels-last tensor.
        replacements.get(last_layer, last_layer).register_forward_hook(_make_output_contiguous)
    return list(convolutions.values())


def _trace_dataflow(model: nn.Module, images: Tensor) -> _Dataflow:
    """Match the inputs and outputs of the leaf modules with the nodes of the autograd graph of one forward pass."""
    input_nodes: dict[nn.Module, list[Node | None]] = defaultdict(list)
    layers_by_output_node: dict[Node | None, nn.Module] = {}
    feature_layers: list[nn.Module] = []
    outputs: list[tuple[nn.Module, Tensor, Node | None]] = []

    def record_input(layer: nn.Module, inputs: tuple) -> None:
        input_nodes[layer].append(getattr(inputs[0], "grad_fn", None) if inputs else None)

    def record_output(layer: nn.Module, _inputs: tuple, output: object) -> None:
        if isinstance(output, Tensor):
            layers_by_output_node.setdefault(output.grad_fn, layer)  # An identity layer is not a producer.
            outputs.append((layer, output, output.grad_fn))
            if output.ndim == 4:
                feature_layers.append(layer)

    with ExitStack() as hooks:
        for layer in model.modules():
            if not any(True for _ in layer.children()):
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
                hooks.enter_context(layer.register_forward_hook(record_output))
        output = model(images.clone().requires_grad_())
    consumer_counts = _count_consumers(extract_scores(output, len(images)).grad_fn)
    producers = {
        layer: [layers_by_output_node.get(node) if consumer_counts[node] == 1 else None for node in nodes]
        for layer, nodes in input_nodes.items()
    }
    last_feature_layer = next((layer for layer in feature_layers[::-1] if len(producers[layer]) == 1), None)
    overwritten_layers = {layer for layer, tensor, node in outputs if tensor.grad_fn is not node}
    return _Dataflow(producers, last_feature_layer, overwritten_layers)


def _count_consumers(output_node: Node | None) -> Counter[Node | None]:
    consumer_counts: Counter[Node | None] = Counter()
    pending_nodes = [output_node] if output_node else []
    while pending_nodes:
        for node, _ in pending_nodes.pop().next_functions:
            if node is not None:
                consumer_counts[node] += 1
                if consumer_counts[node] == 1:
                    pending_nodes.append(node)
    return consumer_counts


def _fold_batch_norm(convolution: nn.Conv2d, batch_norm: nn.BatchNorm2d) -> None:
    assert batch_norm.running_mean is not None and batch_norm.running_var is not None
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight,
        convolution.bias,
        batch_norm.running_mean,
        batch_norm.running_var,
        batch_norm.eps,
        batch_norm.weight,
        batch_norm.bias,
    )


def _convert_convolution(layer: nn.Conv2d) -> FastConv2d:
    """Return an equivalent `FastConv2d` with channels-last weights."""
    geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups", "padding_mode")}
    fast_layer = FastConv2d(layer.in_channels, layer.out_channels, layer.kernel_size, **geometry, device="meta")
    fast_layer.weight = nn.Parameter(layer.weight.to(memory_format=torch.channels_last), requires_grad=False)
    fast_layer.bias = layer.bias
    return fast_layer


def _make_output_contiguous(_layer: nn.Module, _inputs: tuple, output: Tensor) -> Tensor:
    return output.contiguous()
