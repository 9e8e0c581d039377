"""Matrix products and convolutions, written so that compilers vectorise them without leave to reorder sums."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from ._code import Expr, Index, Writer, constant, nodes, scalar_type
from ._elementwise import convert, wrap
from ._graph import NotCovered, Op
from ._tensor import Position, Stored, Tensor, padded, unravel, write

_LANES = 8
_MOST_TERMS = 32  # a sum up to this long is one expression
_BLOCK = 4  # a longer one is added up in blocks of this many terms
_CHAIN = 8  # the terms of an expression go into independent chains about this long, which a processor overlaps

# The two factors of one term, from its place in the result and its place in the sum.
_Factors = Callable[[Position, Index], tuple[Expr, Expr]]


def dot_general(writer: Writer, op: Op, a: Tensor, b: Tensor) -> Stored:
    numbers = op.attributes["dot_dimension_numbers"]
    batch = len(numbers.lhs_batching_dimensions)
    summed = [a.shape[axis] for axis in numbers.lhs_contracting_dimensions]
    split = len(a.shape) - len(summed)

    def element(x: Tensor, bound: list[int], given: Position, free: Position) -> Expr:
        known, rest = dict(zip(bound, given, strict=True)), iter(free)
        value = x.at(tuple(known[axis] if axis in known else next(rest) for axis in range(len(x.shape))))
        return convert(value, x.dtype, op.results[0].dtype)

    def factors(position: Position, term: Index) -> tuple[Expr, Expr]:
        given = position[:batch] + unravel(term, summed)
        return (
            element(
                a, numbers.lhs_batching_dimensions + numbers.lhs_contracting_dimensions, given, position[batch:split]
            ),
            element(b, numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions, given, position[split:]),
        )

    return _sum_of_products(writer, op, math.prod(summed), factors)


def convolution(writer: Writer, op: Op, x: Tensor, kernel: Tensor) -> Stored:
    numbers, attributes, shape = op.attributes["dimension_numbers"], op.attributes, op.results[0].shape
    if attributes["batch_group_count"] != 1:
        raise NotCovered("a convolution with batch groups")
    window = [kernel.shape[axis] for axis in numbers.kernel_spatial_dimensions]
    ones = (1,) * len(window)
    strides, dilations = attributes.get("window_strides", ones), attributes.get("rhs_dilation", ones)
    flips = attributes.get("window_reversal", (False,) * len(window))
    channels = kernel.shape[numbers.kernel_input_feature_dimension]
    group_size = shape[numbers.output_feature_dimension] // attributes["feature_group_count"]
    low, steps = [0] * len(shape), [1] * len(shape)
    for k, axis in enumerate(numbers.input_spatial_dimensions):
        low[axis] = int(attributes["padding"][k, 0]) if "padding" in attributes else 0
        steps[axis] = attributes.get("lhs_dilation", ones)[k]
    image = padded(x, constant(0, scalar_type(x.dtype)), low, steps)

    def factors(position: Position, term: Index) -> tuple[Expr, Expr]:
        *offsets, channel = unravel(term, [*window, channels])
        feature = position[numbers.output_feature_dimension]
        source = {numbers.input_batch_dimension: position[numbers.output_batch_dimension]}
        source[numbers.input_feature_dimension] = divmod(feature, group_size)[0] * channels + channel
        weight = {numbers.kernel_input_feature_dimension: channel, numbers.kernel_output_feature_dimension: feature}
        for k, offset in enumerate(offsets):
            start = position[numbers.output_spatial_dimensions[k]] * strides[k]
            source[numbers.input_spatial_dimensions[k]] = start + offset * dilations[k]
            weight[numbers.kernel_spatial_dimensions[k]] = offset * -1 + (window[k] - 1) if flips[k] else offset
        axes, dtype = range(len(shape)), op.results[0].dtype
        return (
            convert(image(tuple(source[axis] for axis in axes)), x.dtype, dtype),
            convert(kernel.at(tuple(weight[axis] for axis in axes)), kernel.dtype, dtype),
        )

    return _sum_of_products(writer, op, math.prod(window) * channels, factors)


def _sum_of_products(writer: Writer, op: Op, count: int, factors: _Factors) -> Stored:
    shape, dtype = op.results[0].shape, op.results[0].dtype
    if dtype == "bool":
        raise NotCovered(f"the operation '{op.name}' on bool")
    result = Stored.new(shape, dtype)

    def total(position: Position, terms: Sequence[Index]) -> Expr:
        products = [operator.mul(*factors(position, term)) for term in terms]
        return _add_up(products) if products else constant(0, scalar_type(dtype))

    def put(target: Stored, position: Position, value: Expr, add: bool) -> None:
        write(writer, [target], position, [wrap(target.at(position) + value if add else value, dtype)])

    axis = max((k for k, size in enumerate(shape) if size > 1), default=len(shape))  # the innermost loop's
    if count >= 2 * _LANES and 0 not in shape and _lies_along_the_sum(shape, axis, count, factors):
        lanes = Stored.new((_LANES,), dtype)
        for position in writer.nest(shape):
            for block, add in _blocks(writer, count // _LANES):
                for lane in writer.loop(_LANES):
                    put(lanes, (lane,), total(position, [term * _LANES + lane for term in block]), add)
            rest = [total(position, [Index(k)]) for k in range(count - count % _LANES, count)]
            put(result, position, _add_up([lanes.at((Index(k),)) for k in range(_LANES)] + rest), False)
        return result
    for outer in writer.nest(shape[:axis]):
        for block, add in _blocks(writer, count):
            for inner in _whole_vectors_first(writer, shape[axis:]):
                put(result, outer + inner, total(outer + inner, block), add)
    return result


def _add_up(terms: Sequence[Expr]) -> Expr:
    chains = -(-len(terms) // _CHAIN)
    return functools.reduce(operator.add, (functools.reduce(operator.add, terms[k::chains]) for k in range(chains)))


def _blocks(writer: Writer, count: int) -> Iterator[tuple[list[Index], bool]]:
    """The terms of a sum in blocks, each with whether one came before it."""
    blocks = 0 if count <= _MOST_TERMS else (count - 1) // _BLOCK
    first = count - blocks * _BLOCK
    yield [Index(k) for k in range(first)], False
    for block in writer.loop(blocks):
        yield [block * _BLOCK + (first + k) for k in range(_BLOCK)], True


def _whole_vectors_first(writer: Writer, shape: Sequence[int]) -> Iterator[Position]:
    """Loops over the first axis; the rest have length 1. GCC's -O2 vectorises only loops with nothing left over."""
    if not shape:
        yield ()
        return
    whole, rest = shape[0] - shape[0] % _LANES, (Index(),) * (len(shape) - 1)
    for start, count in ((0, whole), (whole, shape[0] - whole)):
        for index in writer.loop(count):
            yield (index + start, *rest)


def _lies_along_the_sum(shape: Sequence[int], axis: int, count: int, factors: _Factors) -> bool:
    """Whether neighbours in memory are terms of one sum, as in W @ x, and not of neighbouring sums, as in x @ W."""

    def strides(step_axis: int | None) -> set[int]:
        here = factors((Index(),) * len(shape), Index())
        there = factors(tuple(Index(int(k == step_axis)) for k in range(len(shape))), Index(int(step_axis is None)))
        return {b - a for a, b in zip(map(_address, here), map(_address, there), strict=True)}

    return strides(None) <= {0, 1} and (axis == len(shape) or not strides(axis) <= {0, 1})


def _address(value: Expr) -> int:
    return next((node.data[1].offset for node in nodes([value]) if node.op == "load"), 0)
