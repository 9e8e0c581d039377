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
_SPLITS = {"aten::chunk", "aten::split", "aten::split_with_sizes", "aten::unbind"}
_LEAVE_VALUES = {"aten::detach_", "aten::squeeze_", "aten::unsqueeze_", "aten::t_", "aten::transpose_"}
_STORES = {"aten::append", "aten::extend", "aten::insert", "aten::_set_item"}
# These may give what they were given, though no schema says so of a tensor.
_GIVE_FIRST = {"aten::dropout", "aten::feature_dropout", "aten::type_as", "aten::__getitem__"}


def plain_views(graph: Any) -> None:
    """`x.data` is `x.detach()`, and after `x.squeeze_()` the name `x` means `x.squeeze()`."""
    for node in list(nodes(graph)):
        renames = node.kind() in _LEAVE_VALUES and node.inputsAt(0).node().owningBlock() == node.owningBlock()
        if renames or node.kind() == "prim::data":
            with graph.insert_point_guard(node):
                view = insert(graph, node.kind()[:-1] if renames else "aten::detach", *node.inputs())
            if renames:
                node.inputsAt(0).replaceAllUsesAfterNodeWith(node, view)
            node.output().replaceAllUsesWith(view)
            node.destroy()


def change_whole_tensors(graph: Any) -> None:
    changes = list(filter(_is_change, nodes(graph)))
    for node in changes:
        node.output().replaceAllUsesWith(node.inputsAt(0))
    for node in changes:
        while _is_piece(whole := _whole(node.inputsAt(0))):
            _slice_pieces(graph, whole.node())
    changed = {_whole(node.inputsAt(0)).unique() for node in changes}
    for node in list(nodes(graph)):
        if node.outputsSize() and _is_piece(node.outputsAt(0)) and _whole(_split(node)).unique() in changed:
            _slice_pieces(graph, node)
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
    return value.node().kind() == "prim::ListUnpack" and value.node().input().node().kind() in _SPLITS


def _split(unpacking: Any) -> Any:
    return unpacking.input().node().inputsAt(0)


def _slice_pieces(graph: Any, unpacking: Any) -> None:
    """The pieces of a split become slices. Only their sizes are still read."""
    split = unpacking.input().node()
    whole, *_, axis = split.inputs()
    pieces = [(piece, piece.uses()) for piece in unpacking.outputs()]
    with graph.insert_point_guard(unpacking):
        start, one = graph.insertConstant(0), graph.insertConstant(1)
    for piece, uses in pieces:
        for use in (use for use in uses if use.user.kind() != "aten::size"):
            with graph.insert_point_guard(use.user):
                if split.kind() == "aten::unbind":
                    view = insert(graph, "aten::select", whole, axis, graph.insertConstant(piece.offset()))
                else:
                    ends = [start]
                    for each, _ in pieces[: piece.offset() + 1]:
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
        insert(graph, "aten::copy_", view, value, graph.insertConstant(False))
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
        if node.kind() in _STORES:
            memory.get(node.inputsAt(0).unique(), set()).update(*(memory.get(v.unique(), ()) for v in node.inputs()))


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
        case "prim::Param":  # of a loop's body
            return [node.owningBlock().owningNode().inputsAt(place + 1)]
        case kind if kind.startswith("prim::"):  # a container is made, or taken apart
            return list(node.inputs())
        case "aten::to" if len({each.type().dtype() for each in (value, node.inputsAt(0))} - {None}) == 2:
            return []
    is_view = "Tensor(" in node.schema().rpartition(") -> ")[2]  # as in "-> Tensor(a)"
    return [node.inputsAt(0)] if is_view or node.kind() in _GIVE_FIRST else []


def _reads_after(user: Any, change: Any, value: Any, order: dict[Any, int]) -> bool:
    """That may be in the next step of a loop."""
    if user.kind() == "aten::size" or change in set(within(user)) - {user}:
        return False
    bodies = [_in_order(block) for node in order if node.kind() == "prim::Loop" for block in node.blocks()]
    return order[user] > order[change] or any(change in b and user in b and value.node() not in b for b in bodies)
