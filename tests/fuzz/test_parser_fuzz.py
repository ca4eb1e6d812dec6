"""Mutated kernels are either refused, or translated to well-formed IR.

HYBRID_FUZZ_CASES and HYBRID_FUZZ_SEED make a longer or a different run.
"""

import ast
import copy
import os
import random
import re

import numpy as np

import hybrid
from tests.frontends.test_language import HELPERS, PROGRAMS, M, X
from tests.support.agreement import function_text, translation_of

CASES, SEED = int(os.environ.get("HYBRID_FUZZ_CASES", 1200)), int(os.environ.get("HYBRID_FUZZ_SEED", 0))
KERNELS = [function_text(body, "x, m, n").strip() for body, _ in PROGRAMS.values()]
TOKEN = re.compile(r"'[^']*'|[\d.]+|\w+|[-+*/<>=!&|^%]+|\s+|.")
ATOMS = """
    x m n s i t 0 1 -1 0.5 1e400 2**63 2**64 -2**70 10**18 True None ... () [] 'int8' 'bfloat16' '' x.dtype m.shape
    x[0] m[0] x[::-1] x[:x[0]] x*2 (x,n) range(n) grid(m.shape) allocate(()) float16(n) uint64(n) bool(n) x[0]>0
    exp min max len sum zip power popcount round sign inf int float bool tuple const_range output_tensor bump pair np
""".split()
SYMBOLS = "+ - * / // % ** << >> & | ^ ~ < == = += **= , : ( ) [ ] . and or not in is if else break continue return"
DTYPES = ["int32", "int32", "int32", "uint8", "uint64", "bool", "float16", "float32"]


def mutate_token(text, rng):
    tokens = TOKEN.findall(text)
    at = rng.choice([at for at, token in enumerate(tokens) if at > 2 and token.strip()])
    like_it = ATOMS if tokens[at][0].isalnum() else SYMBOLS.split()
    tokens[at] = rng.choice(["", tokens[at] * 2, *rng.choices(like_it, k=6)])
    return "".join(tokens)


def mutate_line(text, rng):
    """Lines keep an indent, so none of them leaves the function and runs."""
    lines = text.split("\n")
    at, line = rng.randint(1, len(lines)), rng.choice(rng.choice([text, *KERNELS]).split("\n")[1:] or ["pass"])
    lines[at : at + rng.randint(0, 1)] = ["    " * rng.choice([1, 1, 2]) + line.lstrip()]
    return "\n".join(lines)


def mutate_node(text, rng):
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return text
    kind = rng.choice([ast.expr, ast.expr, ast.expr, ast.stmt, ast.operator])
    places = [node for stmt in tree.body[0].body for node in ast.walk(stmt) if isinstance(node, kind)]
    donor = ast.parse(rng.choice([text, rng.choice(KERNELS), f"def f(): {rng.choice(ATOMS)}"]))
    grafts = [node for stmt in donor.body[0].body for node in ast.walk(stmt) if isinstance(node, kind)]
    if not places or not grafts:
        return text
    place, graft = rng.choice(places), copy.deepcopy(rng.choice(grafts))

    class Graft(ast.NodeTransformer):
        def visit(self, node):
            return graft if node is place else self.generic_visit(node)

    return ast.unparse(Graft().visit(tree))


def mutant(number):
    rng = random.Random(f"{SEED} {number}")
    text = rng.choice(KERNELS)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        text = rng.choice([mutate_token, mutate_line, mutate_node, mutate_node])(text, rng)
    arguments = X.astype(rng.choice(DTYPES)), M.astype(rng.choice(DTYPES)), rng.choice([2, 2, 2, 0, 1.5, np.int8(-1)])
    return text, arguments, rng.random() < 0.3


def test_only_refusals_come_out():
    translated = 0
    for number in range(CASES):
        text, arguments, strict = mutant(number)
        try:
            translation_of(hybrid.kernel(f"{HELPERS}\n{text}", strict=strict), *arguments)
            translated += 1
        except (hybrid.CompileError, hybrid.ShapeError) as refusal:
            assert refusal.remedy, text
        except Exception as error:
            error.add_note(f"case {number}, with strict={strict} and {arguments}:\n{text}")
            raise
    assert translated > CASES // 10
