"""What the importer needs, beyond today's operators, to respell those of older opsets."""

from opdock.definitions.checks import checked_axis
from opdock.definitions.views import with_shape
from opdock.ir import dims
from opdock.ir.graph import Value
from opdock.ir.operator import define, find_operator


@define("OnFlattened", "input -> output")
def on_flattened(x: Value, *, op: str, axis: int) -> Value:
    """Before opset 13, Softmax and its kin took all the axes from `axis` on as one."""
    axis = checked_axis(axis, x.rank)
    rows = with_shape(x, *x.shape[:axis], dims.product(x.shape[axis:]))
    return with_shape(find_operator(op)(rows, axis=-1), *x.shape)


@define("Tuple", "inputs* -> outputs*")
def tuple_(*values: Value) -> tuple[Value, ...]:
    """Stands for a node whose outputs were each made by another."""
    return values
