"""Attention, with no matrix of scores in memory."""

import math
from collections.abc import Iterator, Sequence

from opdock.definitions.creation import full
from opdock.definitions.views import broadcast_to, move_axis
from opdock.ir.dtypes import FLOAT32, HALVES, UINT32
from opdock.plugin import Node, Options, Order, Step, Value, View, dims
from opdock_cpu.kernels.base import NativeKernel, Work, derive_pair, evenly
from opdock_cpu.kernels.maps import byte_stride, space_of
from opdock_cpu.kernels.packing import tiler
from opdock_cpu.kernels.quantizing import DEEPEST, SCALE_ROWS, int16_refusal
from opdock_cpu.kernels.rows import innermost
from opdock_cpu.native.machine import host
from opdock_cpu.native.nests import nest_address
from opdock_cpu.records import Attention
from opdock_cpu.vector.attention import add_block, finish_queries, weigh_keys
from opdock_cpu.vector.matrices import Access
from opdock_cpu.vector.pointwise import transposing_copy
from opdock_cpu.vector.tile import PAIRS, Format

KEYS_PER_BLOCK = 132


def _parts(batch: int, queries: int, panel: int, threads: int) -> tuple[int, int]:
    panels = -(-queries // panel)
    parts = math.gcd(panels, threads) if batch < threads else 1
    return parts, panels // parts


class FlashAttention(NativeKernel):
    """Its own nodes have Q, K and V, then the steps in which those are quantised if they are, then any mask."""

    op = "DotProductAttention"
    dtypes = (FLOAT32, *HALVES)
    form = Format.plain(FLOAT32)

    def refusal(self, node: Node) -> str | None:
        return "it takes no empty input" if any(0 in value.shape for value in node.inputs) else super().refusal(node)

    def prepared(self, q: Value, k: Value, v: Value) -> list[Value]:
        return [q, k, v]

    def lower(self, node: Node, options: Options) -> Value:
        q, k, v, *masks = node.inputs
        masks = [broadcast_to(mask, (*mask.shape[:-1], k.shape[-2])) for mask in masks]
        inputs = [*self.prepared(q, k, v), *masks]
        return self.claim(inputs, (FLOAT32, node.output.shape), masked=bool(masks), **node.attributes)[0]

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        is_mask = node.attributes["masked"] and index == len(node.inputs) - 1
        is_the_same_for_all_queries = is_mask and (view.rank < 2 or view.shape[-2] == 1 or view.strides[-2] == 0)
        fits = index == 2 or is_the_same_for_all_queries or view.is_contiguous_along(-1)
        return None if fits else tuple(range(view.rank))

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        """As the queries lie, which usually makes joining the heads again free."""
        return innermost(inputs[0], -1)

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (q, k, v, *others), (y,), given = step.inputs, step.outputs, step.node.attributes
        (queries, depth), keys, width = q.shape[-2:], k.shape[-2], v.shape[-1]
        mask = others.pop().broadcast((*q.shape[:-1], keys)) if given["masked"] else q
        access: Access | None = "broadcast" if mask.strides[-2] == 0 else "contiguous"
        access, quantized = access if given["masked"] else None, self.form == PAIRS
        panel = host().tile_vectors * host().lanes(FLOAT32)
        block = dims.derive(evenly, keys, KEYS_PER_BLOCK, host().tile_rows, lowest=1)
        heads = dims.product(q.shape[:-2])
        parts, panels = derive_pair(_parts, dims.product(q.shape[:-3]), queries, panel, threads)
        record = Attention(
            tiler=tiler(self.form, panel),
            transpose=transposing_copy(UINT32),
            weigh=weigh_keys(given["scale"], access, quantized),
            add_block=quantized and add_block(),
            finish=finish_queries(given["nan_as_zero"], quantized),
            heads=space_of(*(view.transposed(range(q.rank - 1)) for view in (y, q, k, v, mask, *others))),
            feature_step=byte_stride(v, -1),
            mask_key_step=byte_stride(mask, -1),
            transposes_mask=access == "contiguous",
            head_count=heads,
            parts=parts,
            panels_per_part=panels,
            queries=queries,
            keys=keys,
            keys_per_block=block,
            keys_per_word=self.form.per_word,
            depth=depth // self.form.per_word,
            width=width,
        )
        scratch = (6 + depth + 2 * width + 2 * block) * 4 * panel + 8 * (block + width)
        yield Work(nest_address("attention", "attend"), record, heads * parts * panels, scratch)


class ScaledAttention(FlashAttention):
    """Both products on int16. The weights are scaled to a fixed norm in each block of keys."""

    lossy = True
    form = PAIRS
    FEWEST_QUERIES = 96

    def refusal(self, node: Node) -> str | None:
        keys, depth = node.inputs[1].shape[-2:]
        if not isinstance(depth, int) or depth % 2 or depth > DEEPEST or not dims.assume_at_most(keys, DEEPEST):
            return f"it takes an even depth and up to {DEEPEST:,} keys"
        return int16_refusal() or super().refusal(node)

    def suits(self, node: Node) -> bool:
        """Quantising the keys and values has to be paid for by the queries that meet them."""
        queries, depth = node.inputs[0].shape[-2:]
        return dims.typical(depth) >= 48 and dims.assume_at_most(self.FEWEST_QUERIES, queries)

    def prepared(self, q: Value, k: Value, v: Value) -> list[Value]:
        sides = q, k, move_axis(v, -1, -2)
        (q, k, v), steps = zip(*(SCALE_ROWS.quantize(x, full(x.shape[-1:], 1, FLOAT32)) for x in sides), strict=True)
        return [q, k, move_axis(v, -1, -2), *steps]
