"""Writing an ONNX graph as array expressions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from fl_app.errors import UserError

ROWS = "rows"  # the name of the first axis of every input and output
ML, RUNTIME = "ai.onnx.ml", "com.microsoft"
_OPSETS = {"": 20, ML: 4, RUNTIME: 1}
_IR_VERSION = 9
_END = np.iinfo(np.int64).max


class NotExportable(UserError):
    """A part of the model has no graph."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} cannot be exported. In Python, fl_app.load(RUN).model.module is its "
            "torch.nn.Module, and .model.encode(rows) gives that module's input."
        )


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Its operators broadcast as NumPy's do, and each adds a node."""

    graph: "Graph"
    name: str
    dtype: np.dtype

    __array_ufunc__ = None  # so that an array on the left leaves the operation to us

    def apply(
        self, kind: str, *others: Any, dtype: DTypeLike | None = None, **attributes: Any
    ) -> "Value":
        """An operator on this tensor and others. Numbers among them take this one's type."""
        operands = [self.graph.value(other, self.dtype) for other in others]
        return self.graph.node(kind, [self, *operands], dtype or self.dtype, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.apply("StringConcat" if self.dtype == object else "Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("Div", other)

    __floordiv__ = __truediv__  # for integers that are not negative

    def __mod__(self, other: Any) -> "Value":
        if self.dtype.kind != "f":
            return self.apply("Mod", other)
        rest = self.apply("Mod", other, fmod=1)  # which has the sign of the dividend
        return (rest < 0).where(rest + other, rest)

    def __matmul__(self, other: Any) -> "Value":
        return self.apply("MatMul", other)

    def __and__(self, other: Any) -> "Value":
        return self.apply("And" if self.dtype == bool else "BitwiseAnd", other)

    def __or__(self, other: Any) -> "Value":
        return self.apply("Or" if self.dtype == bool else "BitwiseOr", other)

    def __xor__(self, other: Any) -> "Value":
        return self.apply("BitwiseXor", other)

    def __invert__(self) -> "Value":
        return self.apply("Not")

    def __rshift__(self, bits: int) -> "Value":
        """Of unsigned integers."""
        return self.apply("BitShift", bits, direction="RIGHT")

    def __lt__(self, other: Any) -> "Value":
        return self.apply("Less", other, dtype=bool)

    def __gt__(self, other: Any) -> "Value":
        return self.apply("Greater", other, dtype=bool)

    def __ge__(self, other: Any) -> "Value":
        return self.apply("GreaterOrEqual", other, dtype=bool)

    def __getitem__(self, span: slice) -> "Value":
        """A slice of the last axis."""
        stop = _END if span.stop is None else span.stop
        return self._with_integers("Slice", [span.start or 0], [stop], [-1])

    def equals(self, other: Any) -> "Value":
        """Element by element."""
        return self.apply("Equal", other, dtype=bool)

    def is_nan(self) -> "Value":
        """Element by element."""
        return self.apply("IsNaN", dtype=bool)

    def where(self, if_true: Any, if_false: Any) -> "Value":
        """As `np.where`, with this as the condition. One of the two must be a `Value`."""
        dtype = (if_true if isinstance(if_true, Value) else if_false).dtype
        branches = [self.graph.value(branch, dtype) for branch in (if_true, if_false)]
        return self.apply("Where", *branches, dtype=dtype)

    def astype(self, dtype: DTypeLike) -> "Value":
        """Strings must be numbers, or the whole batch fails."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def reshape(self, *shape: int) -> "Value":
        """A 0 keeps that axis as it is."""
        return self._with_integers("Reshape", shape)

    def with_axis(self) -> "Value":
        """From (...) to (..., 1)."""
        return self._with_integers("Unsqueeze", [-1])

    def take(self, indices: Any, axis: int = -1) -> "Value":
        """As `np.take`."""
        return self._with_integers("Gather", indices, axis=axis)

    def compress(self, mask: "Value") -> "Value":
        """(kept,) the elements, in order, that a mask of this shape selects."""
        return self.apply("Compress", mask)

    def nonzero(self) -> "Value":
        """The places of a vector's true elements."""
        return self.apply("NonZero", dtype=np.int64).reshape(-1)

    def sum(self, keepdims: bool = False) -> "Value":
        """Over the last axis."""
        return self._with_integers("ReduceSum", [-1], keepdims=keepdims)

    def any(self) -> "Value":
        """Over the last axis."""
        return self.astype(np.int32).sum() > 0

    def cumsum(self) -> "Value":
        """Along the last axis."""
        return self._with_integers("CumSum", -1)

    def padded(self, before: int, after: int, filler: Any) -> "Value":
        """With so many more elements along the last axis."""
        return self._with_integers("Pad", [before, after], self._like(filler), [-1])

    def shape(self) -> "Value":
        """As a vector."""
        return self.apply("Shape", dtype=np.int64)

    def positions(self) -> "Value":
        """0, 1 and so on, for each element of a vector."""
        zero = self.graph.value(0, np.int64)
        return zero.apply("Range", self.shape().reshape(), 1)

    def matches(self, pattern: str) -> "Value":
        """Whether each whole string matches a regular expression in the syntax of RE2."""
        return self.apply("RegexFullMatch", dtype=bool, pattern=pattern)

    def lookup(self, table: Mapping[Any, int], default: int) -> "Value":
        """The table's int64 for each string or int64."""
        keys = "keys_strings" if self.dtype == object else "keys_int64s"
        table = table or {"" if self.dtype == object else 0: default}  # it must not be empty
        entries: dict[str, Any] = {keys: list(table), "values_int64s": list(table.values())}
        return self.apply(
            "LabelEncoder", dtype=np.int64, domain=ML, default_int64=default, **entries
        )

    def sum_by(self, groups: "Value", shape: "Value") -> "Value":
        """The rows added up by their (rows,) `groups`, into a tensor of this shape."""
        zeros = self._like(0).apply("Expand", shape)
        return zeros.apply("ScatterND", groups.with_axis(), self, reduction="add")

    def _like(self, value: Any) -> "Value":
        return self.graph.value(value, self.dtype)

    def _with_integers(self, kind: str, *integers: Any, **attributes: Any) -> "Value":
        operands = [self.graph.value(operand, np.int64) for operand in integers]
        return self.apply(kind, *operands, **attributes)


class Input(NamedTuple):
    """One input of a graph."""

    value: Value
    meaning: str  # what the caller must put there
    shape: tuple[str, ...]


class Graph:
    """Collects the nodes. Those that no output needs are left out of the file.

    >>> graph = Graph()
    >>> amount = graph.input("amount", np.float64, "A number")
    >>> graph.model({"doubled": amount * 2})
    """

    def __init__(self) -> None:
        self.inputs: dict[str, Input] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._flags: list[Value] = []
        self._numbers = count()

    def input(self, name: str, dtype: DTypeLike, meaning: str, *axes: str) -> Value:
        """An input of shape (rows, *axes). Strings have the type `object`."""
        if name in self.inputs:
            raise NotExportable(f'A model that reads "{name}" in two ways')
        self.inputs[name] = Input(Value(self, name, np.dtype(dtype)), meaning, (ROWS, *axes))
        return self.inputs[name].value

    def value(self, content: Any, dtype: DTypeLike | None = None) -> Value:
        """A constant, unless it is a `Value` already."""
        if isinstance(content, Value):
            return content
        array = np.asarray(content, dtype)
        self._constants.append(numpy_helper.from_array(array, self._new_name()))
        return Value(self, self._constants[-1].name, array.dtype)

    def node(
        self, kind: str, inputs: Sequence[Value], dtype: DTypeLike, **attributes: Any
    ) -> Value:
        """The only output of a new node."""
        name = self._new_name()
        names = [value.name for value in inputs]
        self._nodes.append(helper.make_node(kind, names, [name], **attributes))
        return Value(self, name, np.dtype(dtype))

    def when(self, condition: Value, compute: Callable[[], Value], otherwise: Value) -> Value:
        """What `compute` gives if a scalar condition holds. Only then are its nodes run."""
        outer = self._nodes
        branches = {}
        for name, branch in ("then_branch", compute), ("else_branch", lambda: otherwise):
            self._nodes = []
            result = _described(branch().apply("Identity"), None)
            branches[name] = helper.make_graph(self._nodes, name, [], [result])
        self._nodes = outer
        return self.node("If", [condition], otherwise.dtype, **branches)

    def rows(self) -> Value:
        """(1,) the number of rows."""
        return next(iter(self.inputs.values())).value.shape()[:1]

    def flag(self, unsure: Value) -> None:
        """Mark the rows in which any of these (rows, k) values is true."""
        self._flags.append(unsure)

    def unsure(self) -> Value:
        """(rows,) whether any flag is set."""
        if not self._flags:
            return self.value(False).apply("Expand", self.rows())
        return concatenate(self._flags).any()

    def model(self, outputs: Mapping[str, tuple[Value, tuple[int, ...]]]) -> onnx.ModelProto:
        """The model with these outputs, each given with its shape after the rows."""
        results = []
        for name, (value, shape) in outputs.items():
            if name in self.inputs:
                raise NotExportable(f'A model with a column called "{name}"')
            self._nodes.append(helper.make_node("Identity", [value.name], [name]))
            results.append(_described(Value(self, name, value.dtype), (ROWS, *shape)))
        needed = set(outputs)
        nodes = _needed_nodes(self._nodes, needed)
        constants = [constant for constant in self._constants if constant.name in needed]
        inputs = [_described(given.value, given.shape) for given in self.inputs.values()]
        graph = helper.make_graph(nodes, "fl-app", inputs, results, constants)
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="fl-app"
        )

    def _new_name(self) -> str:
        return f"fl-app/{next(self._numbers)}"  # unlike any column's


def concatenate(values: Sequence[Value]) -> Value:
    """Along the last axis."""
    first, *others = values
    return first.apply("Concat", *others, axis=-1) if others else first


def as_columns(vector: Value, columns: int) -> Value:
    """(rows, columns), from the columns end to end. It fails if their lengths differ."""
    graph = vector.graph
    shape = concatenate([graph.value([columns], np.int64), graph.rows()])
    return vector.apply("Reshape", shape).apply("Transpose")


def _described(value: Value, shape: Sequence[str | int] | None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(value.name, kind, shape)


def _needed_nodes(nodes: Sequence[onnx.NodeProto], needed: set[str]) -> list[onnx.NodeProto]:
    """The nodes that lead to the `needed` names, to which their own inputs are added."""
    kept = []
    for node in reversed(nodes):
        if needed.isdisjoint(node.output):
            continue
        kept.append(node)
        needed.update(node.input)
        for attribute in node.attribute:
            needed.update(name for inner in attribute.g.node for name in inner.input)
    return kept[::-1]
