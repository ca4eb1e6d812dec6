"""JSON and pickle of schedules and nodes: round trips, the pinned format, and damaged files."""

import copy
import json
import math
import pickle
import pickletools
import random

import numpy as np
import pytest

import hybrid
from hybrid import HybridError, te, tir
from hybrid.frontends.stored import checksum, write
from hybrid.frontends.stored.schema import SCHEMA
from hybrid.frontends.tir.functor import children
from hybrid.frontends.tir.node import Node
from hybrid.ir.verifier import verify
from tests.conftest import ROOT
from tests.fuzz.pipeline_generator import Pipeline
from tests.support.stored_samples import samples

JSON, PICKLE = (ROOT / "tests" / "stored" / f"nodes_format_1.{suffix}" for suffix in ("json", "pickle"))
COPIERS = {
    "json": lambda value: hybrid.load_json(hybrid.save_json(value)),
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "deepcopy": copy.deepcopy,
}
each_copier = pytest.mark.parametrize("copied", COPIERS.values(), ids=COPIERS)


def run(sample, shape, *inputs):
    schedule, *args = sample
    hybrid.build(schedule, args)(*inputs, result := np.empty(shape, "float32"))
    return result


def assert_samples_run(loaded):
    a, b = (np.arange(math.prod(shape), dtype="float32").reshape(shape) % 5 for shape in ((3, 6), (6, 5)))
    np.testing.assert_array_equal(run(loaded["product"], (3, 5), a, b), np.minimum(a @ b, 40))
    x = np.arange(7, dtype="float32")
    decayed = [sum(x[: u + 1].sum() * 0.5 ** (t - u) for u in range(t + 1)) for t in range(7)]
    np.testing.assert_array_equal(run(loaded["recurrences"], (7,), x), decayed[::-1])
    np.testing.assert_array_equal(run(loaded["intrinsics"], (3, 4), a[:, :4].copy()), a[:, :4] * 4)
    assert str(loaded["others"]) == str(samples()["others"])


@each_copier
def test_copies_build_and_run(copied):
    assert_samples_run(copied(samples()))


def test_files_of_format_1_still_open():
    assert_samples_run(hybrid.load_json(JSON.read_text()))
    assert_samples_run(pickle.loads(PICKLE.read_bytes()))
    assert {row[0] for row in json.loads(JSON.read_text())["nodes"]} == set(SCHEMA)


def test_the_schema_has_every_class_and_field():
    def family(cls):
        return {cls}.union(*map(family, cls.__subclasses__()))

    abstract = {"Node", "PrimExpr", "BinaryOpExpr", "Division", "CmpExpr", "Stmt", "BaseComputeOp", "Relation"}
    assert {cls for cls in family(Node) if cls.__name__ not in abstract} == {cls for cls, _ in SCHEMA.values()}
    for node in write(samples())[1]:
        stored = list(SCHEMA[type(node).__name__][1])
        assert set(node.stored_fields()) == {*stored, *(("shape", "dtype") if isinstance(node, te.Tensor) else ())}
        # A loaded node has its fields in the stored order, which must visit its children as a new one does.
        reordered = object.__new__(type(node))
        vars(reordered).update({name: getattr(node, name) for name in stored})
        if isinstance(node, tir.PrimExpr | tir.Stmt | tir.Buffer):
            assert list(map(id, children(reordered))) == list(map(id, children(node)))


def test_a_pickle_names_only_the_public_loader():
    operations = pickletools.genops(pickle.dumps([samples(), te.placeholder((2,)).shape], protocol=3))
    assert {argument for op, argument, _ in operations if op.name == "GLOBAL"} == {"hybrid load_json", "builtins list"}


@each_copier
def test_what_was_shared_is_shared(copied):
    s, a, _, d = samples()["product"]
    loaded = copied({"axis": d.op.axis[0], "d": d, "rest": (s[d], s, a.shape, a)})
    stage, schedule, shape, first = loaded["rest"]
    assert schedule[loaded["d"]] is stage is not s[d]
    assert loaded["d"].op.axis[0] is loaded["axis"] is stage.relations[0].parent
    assert shape[0] is first.shape[0] is loaded["axis"].dom.extent
    assert loaded["d"].op.span == d.op.span


def test_pickles_do_not_depend_on_each_other(tmp_path):
    s, *_, d = samples()["product"]
    with (tmp_path / "first").open("wb") as file:
        pickler = pickle.Pickler(file)
        pickler.dump(s)
        s[d].set_scope("changed")
        first, second = (pickle.loads(pickle.dumps(s)) for _ in range(2))
    assert first.stages[-1].scope == "changed" and first.stages[-1] is not second.stages[-1]


def test_a_shallow_copy_shares_its_parts():
    total = tir.Var("i") + 1
    assert copy.copy(total) is not total and copy.copy(total).a is total.a


@each_copier
def test_depth_costs_no_stack(copied):
    total, tensor = tir.Var("i"), te.placeholder((2,))
    for _ in range(1500):
        total += 1
    for _ in range(300):
        tensor = te.compute((2,), lambda i: tensor[i] + 1)
    total, schedule = copied([total, te.create_schedule(tensor.op)])
    assert total.b.value == 1 and len(schedule.stages) == 301


def test_special_floats_survive_in_strict_json():
    text = hybrid.save_json([tir.const(value) for value in (math.nan, math.inf, -math.inf, -0.0, 0.1)])
    json.loads(text, parse_constant=pytest.fail)
    assert [repr(each.value) for each in hybrid.load_json(text)] == ["nan", "inf", "-inf", "-0.0", "0.1"]


def test_a_file_may_be_reformatted():
    text = json.dumps(json.loads(JSON.read_text()), indent=2, sort_keys=True)
    assert hybrid.save_json(hybrid.load_json(text)) == hybrid.save_json(hybrid.load_json(JSON.read_bytes()))


@pytest.mark.parametrize("seed", range(25))
def test_random_schedules_keep_their_steps(seed):
    pipeline = Pipeline(seed)
    text = hybrid.save_json([pipeline.schedule()[0], pipeline.arguments])
    assert hybrid.save_json(hybrid.load_json(text)) == text


def test_a_cycle_of_attachments_is_refused_only_when_lowered():
    s, *args = samples()["product"]
    s[args[-1]].compute_at(s[args[-1]], s[args[-1]].leaf_iter_vars[0])
    s, *args = COPIERS["json"]([s, *args])
    with pytest.raises(hybrid.ScheduleError, match="cannot attach"):
        hybrid.lower(s, args)


def test_what_cannot_be_saved():
    with pytest.raises(HybridError, match="cannot save a builtin_function"):
        hybrid.save_json(te.compute((2,), lambda i: i, attrs={"callback": print}))
    endless = []
    endless.append(endless)
    with pytest.raises(HybridError, match="holds itself"):
        hybrid.save_json(endless)


def edited(cls, field, value):
    """The stored samples, with a field of the last node of a class changed. `value` may depend on the node's number."""
    document = json.loads(JSON.read_text())
    number, row = [(number, row) for number, row in enumerate(document["nodes"]) if row[0] == cls][-1]
    position = field if isinstance(field, int | slice) else 2 + list(SCHEMA[cls][1]).index(field)
    row[position] = value(number) if callable(value) else value
    return json.dumps(document)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "not JSON"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: b"\xff\xfe\x00", "not JSON"),
        (lambda text: None, "cannot load from a NoneType"),
        (lambda text: '{"root": 1, "nodes": [], "attrs": {"tvm_version": "0.8.0"}}', "not written by hybrid"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*\n(.*\n)*Upgrade"),
        (lambda text: text.replace('"version": 1', '"version": true'), "no format version"),
        (lambda text: text.replace('"nodes"', '"nods"'), "lacks"),
        (lambda text: edited("Add", 0, "os.system"), 'unknown class "os.system"'),
        (lambda text: edited("Add", slice(4, None), []), "has 2 fields, not 3"),
        (lambda text: edited("Add", "a", 7), r"`a` of node \d+ \(Add\) cannot be 7"),
        (lambda text: edited("Add", "a", {"node": 10**6}), "does not come before"),
        (lambda text: edited("Add", "a", lambda own: {"node": own}), "does not come before"),
        (lambda text: edited("Add", "dtype", "float33"), "dtype is unknown"),
        (lambda text: edited("Stage", "group", lambda own: {"node": own}), "inside itself"),
        (lambda text: edited("Split", "factor", None), "exactly one"),
        (lambda text: edited("ProducerLoad", "indices", []), "match the rank"),
        (lambda text: edited("Schedule", "stages", []), "stages do not match"),
        (lambda text: edited("IntImm", "value", 3000), "checksum"),
    ],
)
def test_damage_is_named(damage, message):
    with pytest.raises(HybridError, match=message):
        hybrid.load_json(damage(JSON.read_text()))


def mutated(text, rng):
    """With one value changed and the checksum made to match, so that only the other checks can find it."""
    document = json.loads(text)
    nodes, holder = document["nodes"], None
    value = rng.choice(nodes)
    while isinstance(value, list | dict) and value and (holder is None or rng.random() < 0.8):
        holder, key = value, rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = holder[key]
    if key == "node" and rng.random() < 0.8:
        holder[key] = rng.choice([number for number, row in enumerate(nodes) if row[0] == nodes[value][0]])
    elif isinstance(holder, list) and rng.random() < 0.2:
        holder[key : key + 1] = [value] * rng.choice((0, 2))
    else:
        others = [None, True, -1, 0, 1, 2, 5, 1.5, "", "int8", "handle", "Add", [], {}, {"dict": [[[{}], 1]]}]
        holder[key] = rng.choice([*others, {"node": rng.randrange(len(nodes))}, {"float": "x"}])
    return json.dumps(document | {"checksum": checksum(document)})


def outcome_of_damage(text, seed):
    try:
        schedule, *args = hybrid.load_json(mutated(text, random.Random(seed)))
    except HybridError:
        return "refused"
    try:
        module = hybrid.lower(schedule, args)
    except (hybrid.CompileError, hybrid.ShapeError, hybrid.ScheduleError):
        return "refused by lower"
    verify(module.lowered()["main"].program)
    return "lowered" if str(module) else "empty"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["product", "recurrences", "intrinsics"])
def test_damage_never_crashes(name):
    text = hybrid.save_json(samples()[name])
    assert {"refused", "lowered"} <= {outcome_of_damage(text, seed) for seed in range(120)}
