"""Attention, with no matrix of scores in memory."""

from collections.abc import Iterator, Sequence

from opdock.definitions.attention import dot_product_attention
from opdock.definitions.views import broadcast_to
from opdock.plugin import Node, Options, Order, Step, Value, View, dims, dtypes
from opdock_cpu.kernels.base import NativeKernel, Work, evenly
from opdock_cpu.kernels.maps import byte_stride, space_of
from opdock_cpu.kernels.packing import tiler
from opdock_cpu.kernels.rows import innermost
from opdock_cpu.native.machine import host
from opdock_cpu.native.nests import nest_address
from opdock_cpu.records import Attention
from opdock_cpu.vector.attention import finish_queries, weigh_keys
from opdock_cpu.vector.matrices import Access
from opdock_cpu.vector.pointwise import transposing_copy
from opdock_cpu.vector.tile import Format

_FORMAT = Format.plain(dtypes.FLOAT32)
KEYS_PER_BLOCK = 96


class FlashAttention(NativeKernel):
    op = "DotProductAttention"
    dtypes = (dtypes.FLOAT32, *dtypes.HALVES)

    def refusal(self, node: Node) -> str | None:
        return "it takes no empty input" if any(0 in value.shape for value in node.inputs) else super().refusal(node)

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        is_mask_of_keys = index == 3 and (view.rank < 2 or view.shape[-2] == 1 or view.strides[-2] == 0)
        if is_mask_of_keys or view.is_contiguous_along(-1):
            return None
        return tuple(range(view.rank))

    def lower(self, node: Node, options: Options) -> Value | None:
        """A mask that differs by query has to be whole along the keys, to be transposed."""
        q, k, v, *masks = node.inputs
        if not masks or masks[0].rank < 2 or masks[0].shape[-2] == 1 or masks[0].shape[-1] == k.shape[-2]:
            return None
        mask = broadcast_to(masks[0], (*masks[0].shape[:-1], k.shape[-2]))
        return dot_product_attention(q, k, v, mask, **node.attributes)

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        """As the queries lie, which usually makes joining the heads again free."""
        return innermost(inputs[0], -1)

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (q, k, v, *masks), (y,), given = step.inputs, step.outputs, step.node.attributes
        (queries, depth), keys, width = q.shape[-2:], k.shape[-2], v.shape[-1]
        mask = masks[0].broadcast((*q.shape[:-1], keys)) if masks else q
        access: Access | None = None if not masks else "broadcast" if mask.strides[-2] == 0 else "contiguous"
        panel = host().tile_vectors * host().lanes(q.dtype)
        block = dims.derive(evenly, keys, KEYS_PER_BLOCK, host().tile_rows, lowest=1)
        record = Attention(
            tiler=tiler(_FORMAT, panel),
            transpose=transposing_copy(dtypes.UINT32),
            weigh=weigh_keys(given["scale"], access),
            finish=finish_queries(given["nan_as_zero"]),
            heads=space_of(*(view.transposed(range(q.rank - 1)) for view in (y, q, k, v, mask))),
            mask_key_step=byte_stride(mask, -1),
            transposes_mask=access == "contiguous",
            queries=queries,
            keys=keys,
            keys_per_block=block,
            depth=depth,
            width=width,
        )
        tasks = dims.product(q.shape[:-2]) * dims.ceil_divide(queries, panel)
        scratch = (2 + depth + width + 2 * block) * 4 * panel + 8 * (block + width)
        yield Work(nest_address("attention", "attend"), record, tasks, scratch)
