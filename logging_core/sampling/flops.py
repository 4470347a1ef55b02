"""Counts the floating-point operations of an operator from the shapes that a trace records.

As in published figures of MFU, these are the products of matrices, two for each multiply-add.
"""

import json
import re
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

Shapes = list[list[int]]

UNCOUNTED = re.compile(
    r"aten::.*(mm(_|$)|conv(\d|olution|_)|attention|rnn|lstm$|gru$|linear$|fft_|linalg_(?!.*norm))"
    r"|(?!aten|c10d|_c10d|inductor|profiler|autograd|prim|torch|fsdp)\w+::\w+$"
)
"""Operators that may be such products, unless the operators inside them account for them."""

_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_\w+_attention(_for_cpu|_overrideable)?")


def count(name: str, args: Mapping[str, Any]) -> int | None:
    """Return the FLOPs of one call, or None if this operator or its inputs have no formula."""
    is_backward = name.endswith("_backward")
    is_attention = _FUSED_ATTENTION.fullmatch(name.removesuffix("_backward"))
    shapes, values = args.get("Input Dims", []), args.get("Concrete Inputs", [])
    try:
        if is_attention:
            return 2 * _attention(shapes[1:]) if is_backward else _attention(shapes)
        if name in _FORMULAS and not _has_sparse_input(args):
            return _FORMULAS[name](shapes, values)
    except (ValueError, LookupError, TypeError):  # Nested tensors have no shapes, for example.
        pass
    return None


def _product(left: list[int], right: list[int]) -> int:
    """The left factor has any batch dimension, and the right one may be a vector."""
    return 2 * left[-1] * prod(left[:-1]) * (right[-1] if len(right) > 1 else 1)


def _attention(shapes: Shapes) -> int:
    """A causal mask is not taken off, as in the usual formula of MFU."""
    query, key, value = shapes[:3]
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _convolution(shapes: Shapes, values: list[str]) -> int:
    inputs, weight = shapes[:2]
    if values[6] == "True":  # A transposed convolution applies its weight at each input position.
        return _at_positions(inputs, weight)
    # One number stands for all dimensions.
    strides, paddings, dilations = (json.loads(text) * len(weight) for text in values[3:6])
    sizes = zip(inputs[2:], weight[2:], strides, paddings, dilations, strict=False)
    output = [(n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, stride, pad, gap in sizes]
    return _at_positions([*inputs[:2], *output], weight)


def _convolution_backward(shapes: Shapes, values: list[str]) -> int:
    output, inputs, weight = shapes[:3]
    gradients = sum(json.loads(values[10].lower())[:2])  # Of the input and the weight, if needed.
    return int(gradients * _at_positions(inputs if values[7] == "True" else output, weight))


def _at_positions(image: list[int], weight: list[int]) -> int:
    return 2 * image[0] * prod(image[2:]) * prod(weight)


def _recurrent_layer(shapes: Shapes, _: list[str]) -> int:
    return 2 * prod(shapes[0][:-1]) * (prod(shapes[1]) + prod(shapes[2]))


def _has_sparse_input(args: Mapping[str, Any]) -> bool:
    strides = zip(args.get("Input Dims", ()), args.get("Input Strides", ()), strict=False)
    return any(shape and not stride for shape, stride in strides)


_FORMULAS: dict[str, Callable[[Shapes, list[str]], int]] = {
    **dict.fromkeys(
        ("aten::mm", "aten::bmm", "aten::mv", "aten::_scaled_mm"),
        lambda shapes, _: _product(*shapes[:2]),
    ),
    **dict.fromkeys(
        ("aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_", "aten::addbmm"),
        lambda shapes, _: _product(*shapes[1:3]),
    ),
    "aten::addmv": lambda shapes, _: _product(*shapes[1:3]),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "aten::mkldnn_rnn_layer": _recurrent_layer,
    "aten::mkldnn_rnn_layer_backward": lambda *call: 2 * _recurrent_layer(*call),
}
