"""What constructors and schedule steps ensure, and later code relies on. A loaded node has been through neither."""

from collections.abc import Iterable, Iterator, Sequence

from hybrid.errors import CompileError
from hybrid.frontends.te import tensor as te
from hybrid.frontends.te.intrinsic import TensorComputeOp, TensorIntrin, scalars_of
from hybrid.frontends.te.schedule import Schedule
from hybrid.frontends.te.stage import AttachType, IterVarAttr, Split, Stage, products, sources
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, ProducerLoad, ProducerStore
from hybrid.frontends.tir.datatypes import HANDLE, element_of, lanes_of, spelled
from hybrid.frontends.tir.expr import IntImm, IterVar
from hybrid.frontends.tir.node import Node
from hybrid.frontends.tir.reducers import CommReducer, Reduce

# Each rule says whether it holds, and what is wrong if not. It may rely on the ones before it.
_Rules = Iterator[tuple[object, str]]
_MOST_LANES = 2**16


def contradiction(node: Node) -> str | None:
    """The first rule that a node breaks, given that its fields have the right types and its children break none."""
    return next((problem for holds, problem in _rules(node) if not holds), None)


def _is_dtype(dtype: str) -> bool:
    try:
        return spelled(dtype) == dtype and lanes_of(dtype) < _MOST_LANES
    except CompileError:
        return False


def _same(first: Iterable[Node], second: Iterable[Node]) -> bool:
    return sorted(map(id, first)) == sorted(map(id, second))


def _ranged(axes: Sequence[IterVar], *kinds: int) -> bool:
    return _same(axes, set(axes)) and all(axis.dom is not None and axis.iter_type in kinds for axis in axes)


def _alike(first: Sequence[te.Tensor | Buffer], second: Sequence[te.Tensor | Buffer]) -> bool:
    return [(len(each.shape), each.dtype) for each in first] == [(len(each.shape), each.dtype) for each in second]


def _rules(node: Node) -> _Rules:
    if "dtype" in vars(node):
        yield _is_dtype(vars(node)["dtype"]), "the dtype is unknown"
    match node:
        case IntImm() | tir.FloatImm():
            is_number = node.dtype != HANDLE and element_of(node.dtype).is_float == isinstance(node, tir.FloatImm)
            yield is_number, "the dtype does not suit the value"
        case tir.BinaryOpExpr():
            yield isinstance(node, tir.CmpExpr) <= node.dtype.startswith("bool"), "a comparison is not a bool"
        case ProducerLoad() | ProducerStore() | BufferLoad() | BufferStore():
            target = node.buffer if isinstance(node, BufferLoad | BufferStore) else node.producer
            yield len(node.indices) == len(target.shape), "the indices do not match the rank"
        case st.MatchBuffer():
            yield len(node.starts) == len(node.source.shape), "the indices do not match the rank"
        case Buffer():
            yield len(node.strides) in (0, len(node.shape)), "the strides do not match the rank"
        case CommReducer():
            counts = {len(node.lhs), len(node.rhs), len(node.result), len(node.identity_element)}
            yield len(counts) == 1, "the numbers of operands, results and identities differ"
        case Reduce():
            count = len(node.combiner.result)
            yield len(node.source) == count and len(node.init) in (0, count), "the values do not match the combiner"
            yield 0 <= node.value_index < count, "it picks a value that the reduction lacks"
            yield _ranged(node.axis, IterVar.CommReduce), "an axis is not a reduction's"
        case te.Operation():
            yield from _operation(node)
        case TensorIntrin():
            yield _same(node.inputs, node.op.input_tensors), "the inputs are not those of the operation"
            yield len(node.buffers) == len(node.inputs) + node.op.num_outputs, "the buffers do not match the tensors"
        case Split():
            amounts = [amount for amount in (node.factor, node.nparts) if amount is not None]
            yield len(amounts) == 1, "there is not exactly one of a factor and a number of parts"
            yield not isinstance(amounts[0], IntImm) or amounts[0].value > 0, "the factor is not positive"
        case IterVarAttr():
            yield len(node.pragma_keys) == len(node.pragma_values), "the pragmas do not match their values"
            yield node.iter_type != IterVar.Tensorized or node.tensor_intrin, "the intrinsic is missing"
        case Stage():
            yield from _stage(node)
        case Schedule():
            yield from _schedule(node)


def _operation(op: te.Operation) -> _Rules:
    yield all(_is_dtype(tensor.dtype) for tensor in op.outputs), "the dtype of an output is unknown"
    if isinstance(op, te.BaseComputeOp):
        yield _ranged(op.axis, IterVar.DataPar), "an axis is not an ordinary one"
        yield _ranged(op.reduce_axis, IterVar.CommReduce), "an axis is not a reduction's"
        yield {tensor.ndim for tensor in op.outputs} == {len(op.axis)}, "the axes do not match the rank"
    match op:
        case te.PlaceholderOp():
            yield op.num_outputs == 1, "there is not exactly one output"
        case te.ComputeOp():
            dtypes = [each.dtype for each in op.body]
            yield dtypes == [each.dtype for each in op.outputs], "the body is not the outputs'"
            groups = te.outermost_reductions(op.body)
            yield _same(op.reduce_axis, groups[0][0].axis if len(groups) == 1 else ()), "the axes are not the body's"
        case TensorComputeOp():
            intrin = op.intrin
            yield 0 <= op.schedulable_ndim <= len(op.axis), "it schedules axes that it lacks"
            yield (len(op.inputs), op.num_outputs) == (len(intrin.inputs), intrin.op.num_outputs), "a tensor is missing"
            yield [tensor.ndim for tensor in op.inputs] == list(map(len, op.starts)), "a slice does not match its rank"
            yield len(op.scalar_inputs) == len(scalars_of(intrin)), "a scalar is missing"
            yield not op.reduce_axis or intrin.reduce_update is not None, "the intrinsic cannot continue a reduction"
        case te.ScanOp():
            yield _ranged([op.scan_axis], IterVar.Ordered), "the axis is not a scan's"
            parts = (op.init, op.update, op.state_placeholder)
            ranks = {tuple(tensor.ndim for tensor in part) for part in parts}  # a row is cast when it is stored
            yield len(ranks) == 1 and _alike(parts[2], op.outputs), "the inits, updates and states do not match"
            yield all(isinstance(state.op, te.PlaceholderOp) and state.ndim for state in parts[2]), "a state is invalid"
        case te.ExternOp():
            yield len(op.inputs) == len(op.input_placeholders), "the buffers do not match the inputs"
            yield _alike(op.outputs, op.output_placeholders), "the buffers do not match the outputs"
    if isinstance(op, te.HybridOp):
        made = te.HybridOp("", (), (), (), op.code, op.strict)
        is_same = _same((axis.var for axis in op.axis), (axis.var for axis in made.axis))
        yield is_same and _ranged(op.axis, IterVar.DataPar), "the axes are not the body's loops"


def _stage(stage: Stage) -> _Rules:
    leaves = set(stage.op.root_axes)
    known = set(leaves)
    for relation in stage.relations:
        used, made = sources(relation), products(relation)
        yield leaves.issuperset(used) and known.isdisjoint(made), "a split or a fusion does not follow from the others"
        yield _same(used + made, set(used + made)), "a split or a fusion names an axis twice"
        kinds = {axis.iter_type == IterVar.CommReduce for axis in used + made}
        yield len(kinds) == 1, "a split or a fusion mixes a reduction's axes with others"
        leaves, known = leaves.difference(used).union(made), known.union(made)
    yield _same(stage.leaf_iter_vars, leaves) and _same(stage.all_iter_vars, known), "the axes do not follow"
    yield known.issuperset(stage.iter_var_attrs), "a mark is on an axis of another stage"
    is_tensorized = any(attrs.tensor_intrin for attrs in stage.iter_var_attrs.values())
    yield isinstance(stage.op, te.ComputeOp) or not is_tensorized, "what is tensorized is not a compute"
    yield stage.attach_type in list(AttachType), "the kind of attachment is unknown"
    parts = {stage.attach_type == AttachType.SCOPE, stage.attach_stage is not None, stage.attach_ivar is not None}
    yield len(parts) == 1, "the attachment is incomplete"
    groups = [stage]
    while (group := groups[-1].group) is not None:
        yield group not in groups, "a group is inside itself"
        groups.append(group)


def _schedule(schedule: Schedule) -> _Rules:
    stages = schedule.stage_map
    yield _same(schedule.stages, set(stages.values())), "the stages do not match the operations"
    yield all(op in stages for op in schedule.outputs), "an output has no stage"
    yield all(_alike(op.outputs, stage.op.outputs) for op, stage in stages.items()), "a stage has other outputs"
    earlier: set[Stage] = set()
    for stage in schedule.stages:
        yield stages.get(stage.op) is stage and stage.op.outputs, "a stage has no operation of its own"
        yield all(stages.get(read.op) in earlier for read in stage.op.input_tensors), "a stage is before its inputs"
        earlier.add(stage)
