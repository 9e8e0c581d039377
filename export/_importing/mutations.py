"""Changes in place, as PyTorch's exporter can follow them.

It takes a view for a copy. So a change to a view becomes a change to the whole tensor, and each view of a tensor that
changes is taken afresh where it is read. A change that would still be lost is refused.
"""

from __future__ import annotations

from typing import Any

import torch

from pinnion.runtime import PinnionError

from .scripts import insert, nodes, within

_PARTS = {"aten::slice": "aten::slice_scatter", "aten::select": "aten::select_scatter"}
_SWAPS = {"aten::t", "aten::transpose"}
_VIEWS = {*_PARTS, *_SWAPS, "aten::view", "aten::view_as", "aten::squeeze", "aten::unsqueeze", "aten::unflatten"}
_SPLITS = {"aten::chunk", "aten::split", "aten::split_with_sizes", "aten::unbind", "aten::unsafe_chunk"}
_LEAVE_VALUES = {"aten::detach_", "aten::squeeze_", "aten::unsqueeze_", "aten::t_", "aten::transpose_"}
_STORES = {"aten::append", "aten::extend", "aten::insert", "aten::_set_item"}
# These may give what they were given, though no schema says so of a tensor.
_GIVE_FIRST = {"aten::dropout", "aten::feature_dropout", "aten::type_as", "aten::__getitem__"}


def respell(graph: Any) -> None:
    """Writes `x.data`, `x.squeeze_()`, `x |= y` and `out=` in terms that the exporter has."""
    for node in list(nodes(graph)):
        kind, given = node.kind(), list(node.inputs())
        with graph.insert_point_guard(node):
            if kind == "prim::data":
                value = insert(graph, "aten::detach", *given)
            elif kind in _LEAVE_VALUES and given[0].node().owningBlock() == node.owningBlock():
                given[0].replaceAllUsesAfterNodeWith(node, value := insert(graph, kind[:-1], *given))
            elif kind.startswith("aten::__i") and _is_change(node):
                _copy(graph, value := given[0], insert(graph, kind.replace("__i", "__"), *given))
            elif "Tensor(a!) out) ->" in node.schema():
                _copy(graph, value := given[-1], insert(graph, kind, *given[:-1]))
            elif "Tensor(b!)" in node.schema().rpartition(") -> ")[2]:
                raise PinnionError(f"The model gives {kind} tensors to write into. Use its results, without `out`.")
            else:
                continue
        node.output().replaceAllUsesWith(value)
        node.destroy()


def _copy(graph: Any, target: Any, value: Any) -> None:
    insert(graph, "aten::copy_", target, value, graph.insertConstant(False))


def change_whole_tensors(graph: Any) -> None:
    """After this, no view is changed, and none outlasts a change."""
    changes = list(filter(_is_change, nodes(graph)))
    for node in changes:
        node.output().replaceAllUsesWith(node.inputsAt(0))
    while True:
        changed = {_whole(node.inputsAt(0)).unique() for node in changes}
        pieces = [value for node in nodes(graph) for value in node.outputs() if _is_piece(value)]
        if not (pieces := [p for p in pieces if changed & {p.unique(), _whole(_split(p).inputsAt(0)).unique()}]):
            break
        for piece in pieces:
            _slice_piece(graph, piece)
    for node in [*nodes(graph), *(block.returnNode() for each in nodes(graph) for block in each.blocks())]:
        _take_afresh(graph, node, changed)
    _take_afresh(graph, graph.return_node(), changed)
    for node in changes:
        _change_whole(graph, node)
    torch._C._jit_pass_dce(graph)
    _refuse_lost_changes(graph)
    for node in [node for node in nodes(graph) if node.kind() == "aten::index_put_"]:
        _spell_out_colons(graph, node)


def _is_change(node: Any) -> bool:
    in_place = "(Tensor(a!) self" in node.schema()
    return in_place and node.kind() not in (*_LEAVE_VALUES, "aten::requires_grad_")


def _whole(value: Any) -> Any:
    return _whole(value.node().inputsAt(0)) if value.node().kind() in _VIEWS else value


def _like(old: Any, new: Any) -> Any:
    """With its type and its line of source. The exporter matches slices to an assignment by that, and needs one."""
    new.node().copyMetadata(old.node())
    return new.setType(old.type())


def _is_piece(value: Any) -> bool:
    """Whether it is a known piece of a split, of which more than the size is read."""
    node = value.node()
    numbered = node.kind() == "aten::__getitem__" and str(node.inputsAt(1).toIValue()).isdecimal()
    return (numbered or node.kind() == "prim::ListUnpack") and _split(value).kind() in _SPLITS and _is_read(value)


def _is_read(value: Any) -> bool:
    return any(use.user.kind() != "aten::size" for use in value.uses())


def _split(piece: Any) -> Any:
    return piece.node().inputsAt(0).node()


def _slice_piece(graph: Any, piece: Any) -> None:
    node, (whole, *_, axis) = piece.node(), _split(piece).inputs()
    unpacked = list(node.outputs()) if node.kind() == "prim::ListUnpack" else []
    place = piece.offset() if unpacked else node.inputsAt(1).toIValue()
    for use in (use for use in piece.uses() if use.user.kind() != "aten::size"):
        with graph.insert_point_guard(use.user):
            if _split(piece).kind() == "aten::unbind":
                view = insert(graph, "aten::select", whole, axis, graph.insertConstant(place))
            else:
                ends, one = [graph.insertConstant(0)], graph.insertConstant(1)
                for n in range(place + 1):
                    each = (
                        unpacked[n]
                        if unpacked
                        else insert(graph, node.kind(), node.inputsAt(0), graph.insertConstant(n))
                    )
                    size = insert(graph, "aten::size", each, axis).setType(one.type())
                    ends.append(insert(graph, "aten::add", ends[-1], size).setType(one.type()))
                view = insert(graph, "aten::slice", whole, axis, *ends[-2:], one)
        use.user.replaceInput(use.offset, _like(piece, view))


def _take_afresh(graph: Any, user: Any, changed: set[int]) -> None:
    def afresh(value: Any) -> Any:
        if value.node().kind() not in _VIEWS:
            return value
        viewed, *rest = value.node().inputs()
        return _like(value, insert(graph, value.node().kind(), afresh(viewed), *rest))

    with graph.insert_point_guard(user):
        for place, value in enumerate(list(user.inputs())):
            if _whole(value).unique() in changed:
                user.replaceInput(place, afresh(value))


def _change_whole(graph: Any, node: Any) -> None:
    view, *rest = node.inputs()
    if view.node().kind() not in _VIEWS:
        return
    with graph.insert_point_guard(node):
        if node.kind() == "aten::copy_":
            value = insert(graph, "aten::expand_as", rest[0], view)
        else:
            value = insert(graph, "aten::clone", view, graph.insertConstant(None)).setType(view.type())
            _like(node.output(), insert(graph, node.kind(), value, *rest))
        while (kind := view.node().kind()) in _VIEWS:
            view, *place = view.node().inputs()
            if kind in _PARTS:
                value = insert(graph, _PARTS[kind], view, value, *place)
            elif kind in _SWAPS:
                value = insert(graph, kind, value, *place)
            else:
                value = insert(graph, "aten::reshape_as", value, view)
        _copy(graph, view, value)
    node.destroy()


def _spell_out_colons(graph: Any, node: Any) -> None:
    """The exporter takes the None that stands for the colon of `x[:, indices]` only after a slice of that axis."""
    with graph.insert_point_guard(node):
        for axis, index in enumerate(node.inputsAt(1).node().inputs()):
            if index.node().mustBeNone():
                bounds = map(graph.insertConstant, (axis, 0, 2**63 - 1, 1))
                node.replaceInput(0, _like(node.output(), insert(graph, "aten::slice", node.inputsAt(0), *bounds)))


def _refuse_lost_changes(graph: Any) -> None:
    """Those after which another value that may share the changed memory is read."""
    order = {node: place for place, node in enumerate(_in_order(graph))}
    memory: dict[int, set[int]] = {value.unique(): {value.unique()} for value in graph.inputs()}
    values = list(graph.inputs())
    for node in order:
        if _is_change(node):
            changed = node.inputsAt(0).unique()
            for other in values:
                shares = other.unique() != changed and memory[other.unique()] & memory.get(changed, set())
                if shares and any(_reads_after(use.user, node, other, order) for use in other.uses()):
                    raise PinnionError(
                        f"The model changes a tensor in place ({node.kind()}) while another that it reads later may "
                        "share its memory, as after .data, detach, reshape or permute. That change would be lost. "
                        "Compute a new tensor, as in y = y.clamp(0, 1), or assign to a slice of the tensor itself."
                    )
        for value in (value for value in node.outputs() if "Tensor" in value.type().annotation_str):
            memory[value.unique()] = {value.unique()}.union(*(memory.get(v.unique(), ()) for v in _sources(value)))
            values.append(value)
        for store, kept in _stored(node):
            memory.get(store.unique(), set()).update(memory.get(kept.unique(), ()))


def _stored(node: Any) -> list[tuple[Any, Any]]:
    """Lists, and what they now hold. At the start of a loop's body, that is what its earlier steps put there."""
    stores, carried = [node], {}
    if node.kind() == "prim::Param":
        body = node.owningBlock()
        stores = list(nodes(body))
        carried = {y.unique(): x for x, y in zip(body.inputs(), body.outputs(), strict=False)}
    pairs = [(each.inputsAt(0), value) for each in stores if each.kind() in _STORES for value in each.inputs()]
    for store, value in pairs:  # which grows, by the sources of what a step makes
        pairs += [(store, each) for each in _sources(value) if carried and (store, each) not in pairs]
    return [(store, carried.get(value.unique(), value)) for store, value in pairs]


def _in_order(block: Any) -> list[Any]:
    """The nodes as they finish, with those that stand for each block's arguments and results."""
    inner = [each for node in block.nodes() for each in (*(n for b in node.blocks() for n in _in_order(b)), node)]
    if isinstance(block, torch.Graph):
        return [*inner, block.return_node()]
    return [block.paramNode(), *inner, block.returnNode()]


def _sources(value: Any) -> list[Any]:
    """The values whose memory it may share."""
    node, place = value.node(), value.offset()
    match node.kind():
        case "prim::If":
            return [list(block.outputs())[place] for block in node.blocks()]
        case "prim::Loop":
            return [node.inputsAt(place + 2), list(next(node.blocks()).outputs())[place + 1]]
        case "prim::Param":  # of a loop's body, or of the graph
            loop = node.owningBlock().owningNode()
            return [loop.inputsAt(place + 1)] if loop else []
        case kind if kind.startswith("prim::"):  # a container is made, or taken apart
            return list(node.inputs())
        case "aten::to" if len({each.type().dtype() for each in (value, node.inputsAt(0))} - {None}) == 2:
            return []
    is_view = "Tensor(" in node.schema().rpartition(") -> ")[2]  # as in "-> Tensor(a)"
    return [node.inputsAt(0)] if is_view or node.kind() in _GIVE_FIRST else []


def _reads_after(user: Any, change: Any, value: Any, order: dict[Any, int]) -> bool:
    """That may be in the next step of a loop."""
    only_size = user.kind() == "aten::size" or (user.kind() == "aten::__getitem__" and not _is_read(user.output()))
    if only_size or change in set(within(user)) - {user}:
        return False
    holder = change
    while holder := holder.owningBlock().owningNode():
        body = _in_order(next(holder.blocks())) if holder.kind() == "prim::Loop" else []
        if user in body and value.node() not in body:
            return True
    return order[user] > order[change]
