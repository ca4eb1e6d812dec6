"""Random kernels of the kinds that people train: a batch loop around work that reads shared parameters."""

import contextlib

from tests.fuzz import gradient_generator
from tests.fuzz.expression_generator import SUM, Counter, Value


class Writer(gradient_generator.Writer):
    """The batch counts along `n`, steps along `m`, and features along `p`."""

    def __init__(self, seed):
        super().__init__(seed)
        self.dtypes, self.oddness = ["float64"], self.pick(0, 0, 0, 0.1)
        self.sizes = {"n": self.pick(2, 3, 4, 5, 7), "m": self.pick(2, 3, 4, 5, 6), "p": self.pick(2, 3, 4, 5)}

    def section(self):
        if self.lines and self.chance(0.7):
            return
        with self.loop("n", plain=self.chance(0.9)) as self.batch:
            kinds = [self.recurrence, self.layer, self.compositing, self.table, self.attention, self.selection]
            self.pick(*kinds, self.cut_offs)()
            if self.chance(0.15):
                self.statements(1)

    def given(self, *sizes, shared=0.3):
        """The start of a subscript of a new input, which the batch may share."""
        if self.chance(shared):
            return f"{self.new_input(sizes).name}["
        return f"{self.new_input(('n', *sizes)).name}[{self.batch.name}, "

    def result(self, *sizes):
        return f"{self.new_output(('n', *sizes), SUM).name}[{self.batch.name}{', ' * bool(sizes)}"

    def length(self, size):
        """A bound that is the whole size, a triangle's, or read from an integer array."""
        read = f"{self.pointer(size, self.batch)} + 1" if self.chance(0.35) else size
        return self.pick(read, read, read, f"min({self.batch.name} + 1, {size})")

    @contextlib.contextmanager
    def over(self, size, bounds=None):
        counter = Counter(self.name("i"), size)
        with self.block(f"for {counter.name} in range({bounds or size})", counter, self.sizes[size]):
            yield counter.name

    def scratch(self, shape, fill="0.0"):
        self.line(f"{(name := self.name('s'))} = np.full({shape}, {fill}, 'float64')")
        return name

    def scalar(self, value):
        return self.new_scalar(Value(value, None, SUM), SUM, "float64").name

    def squashed(self, text):
        return self.pick("tanh({})", "sigmoid({})", "sin({})", "(0.5 * ({}))").format(text)

    def dot(self, first, second):
        """Of two rows of length `p`, each given as the start of a subscript."""
        if self.chance(0.4):
            return self.scalar(self.pick("{}:] @ {}:]", "({}:] * {}:]).sum()").format(first, second))
        total = self.scalar("0")
        with self.over("p") as d:
            self.line(f"{total} += {first}{d}] * {second}{d}]")
        return total

    def perhaps_jump(self, chance, *values):
        for jump in self.some(["break", "continue"], 2):
            if self.chance(chance):
                own = f"{self.pick(*values)} {self.pick('< 0.15', '< 0.3', '> 0.8')}"
                self.line(f"if {own if self.chance(0.8) else self.condition()}: {jump}")

    def recurrence(self):
        """A scan of each feature, with the steps outside or inside."""
        x, gate, y = self.given("m", "p"), self.given("p", shared=0.8), self.result("m", "p")
        bounds = self.length("m")

        def step(state, t, d):
            kept = self.pick(f"sigmoid({gate}{d}]) * {state}", self.squashed(f"{state} * {gate}{d}]"))
            new = self.pick("{} + {}", "{} + {}", "max({}, {})", "np.logaddexp({}, {})").format(kept, f"{x}{t}, {d}]")
            self.line(f"{state} = {new}")
            self.line(f"{y}{t}, {d}] = {self.binary(Value(state, 'float64', SUM), self.value(0)).text}")

        if self.chance(0.5):
            state = self.scratch("p", self.pick("0.0", "0.5"))
            with self.over("m", bounds) as t, self.over("p") as d:
                return step(f"{state}[{d}]", t, d)
        with self.over("p") as d:
            state = self.scalar(self.pick("0", f"{gate}{d}]"))
            with self.over("m", bounds) as t:
                step(state, t, d)
                self.perhaps_jump(0.15, state)

    def layer(self):
        """A recurrence whose steps hold products: of the state with weights, or of a matrix state with the inputs."""
        x, y, is_matrix = self.given("m", "p", shared=0.1), self.result("m", "p"), self.chance(0.4)
        state = self.scratch("(p, p)" if is_matrix else "p", self.pick("0.0", "0.5"))
        with self.over("m", self.length("m")) as t:
            if is_matrix:
                key, change = f"tanh({self.given('m', 'p')}{t}])", self.name("s")
                self.line(f"{change} = {self.pick('{}{}] - {} @ {}', '{}{}]').format(x, t, key, state)}")
                self.line(f"{state} {self.pick('+=', f'= 0.5 * {state} +')} np.outer({key}, {change})")
                return self.line(f"{y}{t}] = {x}{t}] @ {state}")
            weights = self.new_input(("p", "p")).name
            if self.chance(0.5):
                product = self.pick("{w} @ {s}", "{s} @ {w}", "{s} @ {w}.T + {x} @ {w}")
                self.line(f"{state} = tanh({product.format(w=weights, s=state, x=f'{x}{t}]')} + {x}{t}])")
            else:
                following = self.scratch("p")
                with self.over("p") as d:
                    total = self.dot(f"{weights}[{d}, ", f"{state}[")
                    self.line(f"{following}[{d}] = {self.squashed(f'{total} + {x}{t}, {d}]')}")
                self.line(f"{state}[:] = {following}")
            self.line(f"{y}{t}] = {state}")

    def cut_offs(self):
        """Pairs whose terms count only within some limits, with values that several branches share or replace."""
        own, other, y = self.given(shared=0), self.given("m", shared=0.9), self.result()
        with self.over("m", self.length("m")) as j:
            values = [self.scalar(self.squashed(f"{own.rstrip(', ')}] * {other}{j}]"))]
            for _ in range(self.pick(1, 2, 3, 4)):
                term = self.squashed(f"{self.pick(*values)} * {self.pick(*values, f'{other}{j}]')}")
                test = f"if {self.pick(*values)} {self.pick('< 0.1', '> 0.1', '< 0.6', '> 0.6')}: "
                if self.chance(0.4):
                    values.append(self.scalar(self.pick(term, "1.0")))
                self.line(test * self.chance(0.8) + self.pick(f"{y}] += {term}", f"{self.pick(*values)} = {term}"))
            self.line(f"if {self.pick(*values)} {self.pick('< 0.4', '> 0.2')}: {y}] += {' * '.join(values)}")

    def compositing(self):
        """An inner loop over shared parameters, which skips some of them and may end early."""
        centre, colour, y = self.given("m", shared=0.9), self.given("m", "p", shared=0.9), self.result("p")
        left = self.scalar("1")
        with self.over("m", self.length("m")) as g:
            share = self.pick("sigmoid({} * {})", "min(0.9, exp(-({} - {}) ** 2))")
            share = self.scalar(share.format(f"{centre}{g}]", self.value(0).text))
            self.perhaps_jump(0.75, share, left, f"{left} * (1 - {share})")
            with self.over("p") as c:
                self.line(f"{y}{c}] += {colour}{g}, {c}] * {share} * {left}")
            self.line(self.pick(f"{left} *= 1 - {share}", f"{left} -= {share} * {left}", f"{left} += {share}"))
        if self.chance(0.3):
            self.line(f"{self.result()}] = {left}")

    def table(self):
        """A dynamic programme, in which a cell combines those above it, beside it and on its diagonal."""
        cost, (rows, columns) = self.given("m", "p", shared=0.15), map(self.length, "mp")
        combine = self.pick(*["np.logaddexp({}, {})"] * 3, "max({}, {})", "min({}, {})", "0.5 * ({} + {})")
        table = self.scratch("(m, p)", self.pick("0.0", "-np.inf") if combine.startswith(("np", "max")) else "0.0")
        self.line(f"{table}[0] = {cost}0]" if self.chance(0.6) else f"{table}[0, 0] = {cost}0, 0]")
        with self.over("m", f"1, {rows}") as t, self.over("p", columns) as u:
            best = self.scalar(f"{table}[{t} - 1, {u}]")
            for row, back in self.some([(f"{t} - 1", 1), (t, 1), (f"{t} - 1", 2)], self.pick(1, 2, 2)):
                guard = f"{u} >= {back}" + (f" and {self.condition()}" if self.chance(0.2) else "")
                self.line(f"if {guard}: {best} = {combine.format(best, f'{table}[{row}, {u} - {back}]')}")
            label = self.pointer("p", self.scope.counters[-1]) if self.chance(0.35) else u
            self.line(f"{table}[{t}, {u}] = {best} + {cost}{t}, {label}]")
        last = f"{table}[max({rows}, 1) - 1, max({columns}, 1) - 1]"
        self.line(f"{self.result()}] = max({self.pick(last, last, combine.format(last, f'{table}[0, 0]'))}, -50)")

    def attention(self):
        """Products, a row's maximum and sum, and a weighted mean: in passes over the row, or in one."""
        query, keys, values = self.given("p", shared=0), *(self.given("m", "p", shared=0.8) for _ in range(2))
        bounds, y = self.length("m"), self.result("p")
        most, total = self.scalar(self.pick("-np.inf", "-30")), self.scalar(self.pick("1e-3", "1"))
        if self.chance(0.3):
            mean = self.scratch("p")
            with self.over("m", bounds) as j:
                score = self.dot(query, f"{keys}{j}, ")
                higher = self.scalar(f"max({most}, {score})")
                self.line(f"{total} = {total} * exp({most} - {higher}) + exp({score} - {higher})")
                self.line(f"{mean} = {mean} * exp({most} - {higher}) + exp({score} - {higher}) * {values}{j}]")
                self.line(f"{most} = {higher}")
            return self.line(f"{y}:] = {mean} / {total}")
        scores = self.scratch("m")
        with self.over("m", bounds) as j:
            self.line(f"{scores}[{j}] = {self.dot(query, f'{keys}{j}, ')}")
            self.line(f"{most} = max({most}, {scores}[{j}])")
        with self.over("m", bounds) as j:
            self.line(f"{scores}[{j}] = exp({scores}[{j}] - {most})")
            self.line(f"{total} += {scores}[{j}]")
        with contextlib.ExitStack() as loops:
            at = {size: loops.enter_context(self.over(size, size == "m" and bounds)) for size in self.some("mp", 2)}
            self.line(f"{y}{at['p']}] += {scores}[{at['m']}] * {values}{at['m']}, {at['p']}] / {total}")

    def selection(self):
        """A row of scores, from a product or a lookup, and then its cross-entropy, its softmax or its best two."""
        row, weights = self.name("s"), self.new_input(("m", "p")).name
        if self.chance(0.5):
            self.line(f"{row} = {self.given('m', shared=0)}:] @ {weights}")
        else:
            self.line(f"{row} = {weights}[{self.pointer('m', self.batch)}] * {self.value(0).text}")
        shifted = f"np.exp({row} - {row}.max())"
        if self.chance(0.35):
            label = self.pointer("p", self.batch)
            return self.line(f"{self.result()}] = {row}.max() + log({shifted}.sum()) - {row}[{label}]")
        if self.chance(0.4):
            return self.line(f"{self.result('p')}:] = {shifted} / {shifted}.sum()")
        y, where = self.result("p"), self.name("w")
        with self.over("p", "2") as k:
            self.line(f"{where} = {row}.argmax()")
            self.line(f"{y}{k}] = {self.squashed(f'{row}[{where}]')}")
            self.line(f"{row}[{where}] = -np.inf")
