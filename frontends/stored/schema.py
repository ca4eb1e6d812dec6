"""Format 1 of stored nodes: each class, which is stored by its name, with its fields in their stored order.

Files in this format must open in every later release. To change a class, add a format, and keep reading this one.
"""

from types import NoneType
from typing import Any

from hybrid.frontends.te.intrinsic import TensorComputeOp, TensorIntrin
from hybrid.frontends.te.schedule import Schedule
from hybrid.frontends.te.stage import Fuse, IterVarAttr, Relation, Singleton, Split, Stage
from hybrid.frontends.te.tensor import ComputeOp, ExternOp, HybridOp, Operation, PlaceholderOp, ScanOp, Tensor
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, Load, ProducerLoad, ProducerStore, Store
from hybrid.frontends.tir.expr import IterVar, PrimExpr, Var
from hybrid.frontends.tir.node import Node, PointerType, PrimType, Stmt
from hybrid.frontends.tir.reducers import CommReducer, Reduce

FORMAT, VERSION = "hybrid.nodes", 1

# What a field holds: a class, a range of ints, `[kind]` for a sequence, `{kind: kind}` for a dict, or one of a tuple.
Kind = Any

# A file lists each node after those that it refers to, so it cannot hold a cycle. Only these fields may point ahead.
LINKS = ("attach_stage", "group")

_UNARY = {"dtype": str, "value": PrimExpr}
_BINARY = {"dtype": str, "a": PrimExpr, "b": PrimExpr}
_VARIABLE = {"name": str, "dtype": str, "type_annotation": (PointerType, NoneType)}
_MAYBE_EXPR, _MAYBE_STMT, _MAYBE_AXIS = (PrimExpr, NoneType), (Stmt, NoneType), (IterVar, NoneType)
_NOTES = {object: object}
_LANES, _ITER_TYPES = range(1, 2**16), range(9)
# An operation owns its tensors: it stores the shape and dtype of each, and a stored Tensor only picks one of them.
_OPERATION = {"name": str, "tag": str, "attrs": _NOTES, "outputs": [{str: ([PrimExpr], str)}]}
_COMPUTE = {**_OPERATION, "axis": [IterVar], "reduce_axis": [IterVar]}
_PLACEHOLDERS = {"input_placeholders": [Buffer], "output_placeholders": [Buffer]}
_EXTERN = {**_OPERATION, "inputs": [Tensor], **_PLACEHOLDERS, "code": Stmt}

_FIELDS: dict[type[Node], dict[str, Kind]] = {
    PrimType: {"dtype": str},
    PointerType: {"element_type": PrimType, "storage_scope": str},
    Var: _VARIABLE,
    tir.SizeVar: _VARIABLE,
    tir.IntImm: {"dtype": str, "value": range(-(2**63), 2**64)},
    tir.FloatImm: {"dtype": str, "value": float},
    tir.StringImm: {"value": str},
    tir.Cast: _UNARY,
    tir.ImplicitCast: _UNARY,
    **dict.fromkeys(tir.BINARY, _BINARY),
    tir.Not: {"dtype": str, "a": PrimExpr},
    tir.Select: {"dtype": str, "condition": PrimExpr, "true_value": PrimExpr, "false_value": PrimExpr},
    tir.Let: {"dtype": str, "var": Var, "value": PrimExpr, "body": PrimExpr},
    tir.Op: {"name": str},
    tir.Call: {"dtype": str, "op": tir.Op, "args": [(PrimExpr, Buffer)]},
    tir.Ramp: {"dtype": str, "base": PrimExpr, "stride": PrimExpr, "lanes": _LANES},
    tir.Broadcast: {**_UNARY, "lanes": _LANES},
    tir.Shuffle: {"dtype": str, "vectors": [PrimExpr], "indices": [PrimExpr]},
    ProducerLoad: {"dtype": str, "producer": Tensor, "indices": [PrimExpr]},
    BufferLoad: {"dtype": str, "buffer": Buffer, "indices": [PrimExpr]},
    Load: {"dtype": str, "buffer_var": Var, "index": PrimExpr, "predicate": PrimExpr},
    tir.Range: {"min": PrimExpr, "extent": PrimExpr},
    IterVar: {"dom": (tir.Range, NoneType), "var": Var, "iter_type": _ITER_TYPES, "thread_tag": str},
    CommReducer: {"lhs": [Var], "rhs": [Var], "result": [PrimExpr], "identity_element": [PrimExpr]},
    Reduce: {"dtype": str, "combiner": CommReducer, "source": [PrimExpr], "axis": [IterVar]}
    | {"condition": PrimExpr, "value_index": int, "init": [PrimExpr]},
    Buffer: {
        "shape": [PrimExpr],
        "dtype": str,
        "name": str,
        "data": Var,
        "strides": [PrimExpr],
        "elem_offset": PrimExpr,
    }
    | {"data_alignment": int, "offset_factor": int, "buffer_type": str},
    st.For: {"loop_var": Var, "min": PrimExpr, "extent": PrimExpr, "kind": range(5), "body": Stmt}
    | {"thread_binding": _MAYBE_AXIS, "annotations": _NOTES},
    st.While: {"condition": PrimExpr, "body": Stmt},
    st.IfThenElse: {"condition": PrimExpr, "then_case": Stmt, "else_case": _MAYBE_STMT},
    BufferStore: {"buffer": Buffer, "value": PrimExpr, "indices": [PrimExpr]},
    ProducerStore: {"producer": Tensor, "value": PrimExpr, "indices": [PrimExpr]},
    Store: {"buffer_var": Var, "value": PrimExpr, "index": PrimExpr, "predicate": PrimExpr},
    st.Allocate: {"buffer_var": Var, "dtype": str, "extents": [PrimExpr], "condition": PrimExpr}
    | {"body": Stmt, "annotations": _NOTES},
    st.MatchBuffer: {"buffer": Buffer, "source": Buffer, "starts": [PrimExpr], "body": Stmt},
    st.AttrStmt: {"node": object, "attr_key": str, "value": PrimExpr, "body": Stmt},
    st.LetStmt: {"var": Var, "value": PrimExpr, "body": Stmt},
    st.AssertStmt: {"condition": PrimExpr, "message": PrimExpr, "body": Stmt, "error": str, "remedy": str},
    st.SeqStmt: {"seq": [Stmt]},
    st.Evaluate: {"value": PrimExpr},
    st.Prefetch: {"buffer": Buffer, "bounds": [tir.Range]},
    st.Break: {},
    st.Continue: {},
    st.PrimFunc: {
        "params": [Var],
        "body": Stmt,
        "ret_type": object,
        "buffer_map": {Var: Buffer},
        "attrs": (_NOTES, NoneType),
    },
    Tensor: {"op": Operation, "value_index": int},
    Operation: _OPERATION,
    PlaceholderOp: _OPERATION,
    ComputeOp: {**_COMPUTE, "body": [PrimExpr]},
    TensorComputeOp: {**_COMPUTE, "schedulable_ndim": int, "intrin": TensorIntrin, "inputs": [Tensor]}
    | {"starts": [[PrimExpr]], "scalar_inputs": [PrimExpr]},
    ScanOp: {**_OPERATION, "scan_axis": IterVar, "init": [Tensor], "update": [Tensor]}
    | {"state_placeholder": [Tensor], "inputs": [Tensor]},
    ExternOp: _EXTERN,
    HybridOp: {**_EXTERN, "axis": [IterVar], "strict": bool},
    TensorIntrin: {"name": str, "op": ComputeOp, "inputs": [Tensor], "buffers": [Buffer], "scalar_params": [Var]}
    | {"body": _MAYBE_STMT, "reduce_init": _MAYBE_STMT, "reduce_update": _MAYBE_STMT},
    Split: {"parent": IterVar, "outer": IterVar, "inner": IterVar, "factor": _MAYBE_EXPR, "nparts": _MAYBE_EXPR},
    Fuse: {"outer": IterVar, "inner": IterVar, "fused": IterVar},
    Singleton: {"iter": IterVar},
    IterVarAttr: {"iter_type": _ITER_TYPES, "bind_thread": _MAYBE_AXIS, "tensor_intrin": (TensorIntrin, NoneType)}
    | {"pragma_keys": [tir.StringImm], "pragma_values": [PrimExpr]},
    Stage: {"op": Operation, "origin_op": Operation, "all_iter_vars": [IterVar], "leaf_iter_vars": [IterVar]}
    | {"relations": [Relation], "iter_var_attrs": {IterVar: IterVarAttr}}
    | {"attach_type": int, "attach_stage": (Stage, NoneType), "attach_ivar": _MAYBE_AXIS, "scope": str}
    | {"store_predicate": _MAYBE_EXPR, "is_output": bool, "group": (Stage, NoneType)},
    Schedule: {"outputs": [Operation], "stages": [Stage], "groups": [Stage], "stage_map": {Operation: Stage}},
}
SCHEMA = {cls.__name__: (cls, fields) for cls, fields in _FIELDS.items()}


def fits(value: object, kind: Kind) -> bool:
    match kind:
        case tuple():
            return any(fits(value, choice) for choice in kind)
        case list():
            return isinstance(value, tuple | list) and all(fits(item, kind[0]) for item in value)
        case dict():
            ((key, item),) = kind.items()
            return isinstance(value, dict) and fits(list(value), [key]) and fits(list(value.values()), [item])
        case range():
            return type(value) is int and value in kind
    return isinstance(value, kind) and not (kind is int and isinstance(value, bool))
