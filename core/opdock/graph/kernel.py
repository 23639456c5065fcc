"""What the passes need to know of a kernel."""

from collections.abc import Sequence

from opdock.graph.memory import Order, View
from opdock.ir.dims import Shape
from opdock.ir.graph import Node

# The operator of a kernel that takes any expression over the primitives, on operands with any strides.
POINTWISE = "Pointwise"


class Kernel:
    """One way to run one operator. Each backend has its own subclass, which adds how to launch it."""

    op: str
    fuses = False  # whether it applies a pointwise epilogue to its only output
    writes_anywhere = False  # whether its only output may be a part of a larger tensor
    lossy = False  # whether it is only for precision="fast"
    package = "opdock"  # the distribution that registered it

    @property
    def name(self) -> str:
        return type(self).__name__

    def refusal(self, node: Node) -> str | None:
        """Why it cannot run this node, in words, or None if it can."""
        return None

    def suits(self, node: Node) -> bool:
        """False if it can run the node, but a later kernel of the table is probably faster. Tuning tries it anyway."""
        return True

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        """None if it can read this input as it lies. Otherwise the order of the dense copy that it wants."""
        return None if view.is_dense() else tuple(range(view.rank))

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        """The order in which it writes its first output, densely. None is row-major."""
        return None

    def corners(self, node: Node) -> Sequence[Shape]:
        """For a kernel that copies its inputs into its output, in any order of axes: where each of them starts.

        An input may then have been written in place already, and its view is that part of the output.
        """
        return ()
