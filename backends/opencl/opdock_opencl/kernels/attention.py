"""Attention, a block of keys at a time, without the matrix of scores in memory.

Lanes are queries, so the softmax needs nothing across lanes, and keys and values are read as they lie. A team shares
a tile of queries. Its members split each block by key for the scores, and then by feature for the output.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opdock.plugin import Node, Order, Step, View, dims, dtypes
from opdock_opencl.kernels.base import OpenClKernel, node_of, spread
from opdock_opencl.source import Context, Dispatch, Source
from opdock_opencl.spelling import scalar_name
from opdock_opencl.tiling import LOCAL_BYTES

MAX_FEATURES = 256

_ATTENTION = """
    #define EACH(n, limit) _Pragma("unroll") for (int n = 0; n < limit; n++)
    $shared $Vector queries_held[FEATURES][VECTORS], outputs[FEATURES][VECTORS], weights[BLOCK][VECTORS];
    const int batch = task / tiles, first_query = task % tiles * (VECTORS * WIDTH);
    $locate
    for (int n = member; n < depth * VECTORS; n += TEAM) {
        const int query = min(first_query + n % VECTORS * WIDTH, queries - 1);
        queries_held[n / VECTORS][n % VECTORS] = $load_query;
    }
    for (int feature = member * RUN; feature < width; feature += TEAM * RUN)
        EACH(r, RUN) EACH(v, VECTORS) outputs[feature + r][v] = 0;
    $Vector highest[VECTORS], total[VECTORS], shrink[VECTORS], sums[RUN][VECTORS];
    EACH(v, VECTORS) { highest[v] = -INFINITY; total[v] = 0; }
    global const $Element *line[RUN];

    for (int first_key = 0; first_key < keys; first_key += BLOCK) {
        const int block = min((int)BLOCK, keys - first_key);
        $barrier
        for (int key = member * RUN; key < block; key += TEAM * RUN) {
            EACH(r, RUN) {
                line[r] = k + k_batch + min(first_key + key + r, keys - 1) * k_row;
                EACH(v, VECTORS) sums[r][v] = 0;
            }
            for (long at = 0; at < depth; at++) EACH(r, RUN) {
                const $Vector factor = $key_element;
                EACH(v, VECTORS) sums[r][v] = fma(factor, queries_held[at][v], sums[r][v]);
            }
            EACH(r, RUN) EACH(v, VECTORS) weights[key + r][v] = sums[r][v] * $scale;
            $add_mask
        }
        $barrier
        $Vector shift[VECTORS];
        EACH(v, VECTORS) shift[v] = highest[v];
        for (int key = 0; key < block; key++)
            EACH(v, VECTORS) shift[v] = weights[key][v] > shift[v] ? weights[key][v] : shift[v];
        #pragma unroll 1
        for (int v = 0; v < VECTORS; v++) {
            const $Vector before = highest[v];
            highest[v] = shift[v];
            // While every key so far is masked out, there is nothing to shift by.
            shift[v] = shift[v] == ($Vector)(-INFINITY) ? ($Vector)(0) : shift[v];
            shrink[v] = exp(before - shift[v]);
        }
        $barrier
        for (int n = member; n < block * VECTORS; n += TEAM)
            weights[n / VECTORS][n % VECTORS] = exp(weights[n / VECTORS][n % VECTORS] - shift[n % VECTORS]);
        $barrier
        EACH(v, VECTORS) sums[0][v] = 0;
        for (int key = 0; key < block; key++) EACH(v, VECTORS) sums[0][v] += weights[key][v];
        EACH(v, VECTORS) total[v] = total[v] * shrink[v] + sums[0][v];
        for (int feature = member * RUN; feature < width; feature += TEAM * RUN) {
            EACH(r, RUN) {
                line[r] = values + values_batch + first_key * values_row + min(feature + r, width - 1) * values_step;
                EACH(v, VECTORS) sums[r][v] = 0;
            }
            for (long at = 0; at < block; at++) EACH(r, RUN) {
                const $Vector factor = $value_element;
                EACH(v, VECTORS) sums[r][v] = fma(factor, weights[at][v], sums[r][v]);
            }
            EACH(r, RUN) EACH(v, VECTORS) outputs[feature + r][v] = fma(outputs[feature + r][v], shrink[v], sums[r][v]);
        }
    }
    $barrier
    for (int n = member; n < width * VECTORS; n += TEAM) {
        const int v = n % VECTORS, query = first_query + v * WIDTH;
        $Vector result = outputs[n / VECTORS][v] / total[v];
        if (nan_as_zero) result = total[v] > ($Vector)(0) ? result : ($Vector)(0);
        if (query < queries) $store
    }
    #undef EACH"""

_ADD_MASK = """
    #pragma unroll 1
    for (int n = key * VECTORS; n < min(key + RUN, block) * VECTORS; n++) {{
        const int query = min(first_query + n % VECTORS * WIDTH, queries - 1);
        weights[n / VECTORS][n % VECTORS] += {};
    }}"""


class Attention(OpenClKernel):
    op = "DotProductAttention"

    def refusal(self, node: Node) -> str | None:
        features = (node.inputs[0].shape[-1], node.output.shape[-1])
        if not all(isinstance(size, int) and 0 < size <= MAX_FEATURES for size in features):
            return f"its attention takes heads of a fixed size, up to {MAX_FEATURES}"
        return "there are no keys" if node.inputs[1].shape[-2] == 0 else super().refusal(node)

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        """Layers share a mask, so it is turned once to have its queries side by side."""
        if index < 3 or view.rank < 2 or view.is_contiguous_along(-2) or view.strides[-2] == 0:
            return None
        return (*range(view.rank - 2), view.rank - 1, view.rank - 2)

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        """As the queries lie, so that joining the heads again is free."""
        last = node.output.rank - 1
        return (*(axis for axis in inputs[0].order if axis != last), last)

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        source, attributes, tiling = Source("attention", context), node_of(step).attributes, context.tiling
        (q, k, v, *masks), (out,) = step.inputs, step.outputs
        outer, (queries, depth), keys, width = q.shape[:-2], q.shape[-2:], k.shape[-2], v.shape[-1]
        views = {"q": q, "k": k, "values": v, "out": out}
        if masks:
            views["mask"] = masks[0].broadcast((*outer, queries, keys))
        for name, view in views.items():
            source.tensor(name, view, writes=name == "out")
            source.sizes(**{f"{name}_row": view.strides[-2], f"{name}_step": view.strides[-1]})
        team, features = tiling.group > 1, int(dims.round_up(dims.maximum(depth, width), 64))
        run, block, held = (1, tiling.group, 4) if team else (4, 64, tiling.tile.vectors)
        vector_bytes = source.width * dtypes.widened(q.dtype).itemsize
        if team:
            held = max(min(held, LOCAL_BYTES // ((2 * features + block) * vector_bytes)), 1)
        if isinstance(queries, int) and queries <= source.width:
            held = 1
        tiles, vectors = dims.ceil_divide(queries, held * source.width), source.vectors(q.dtype)
        source.constants(FEATURES=features, VECTORS=held, RUN=run, BLOCK=block)
        source.sizes(queries=queries, keys=keys, depth=depth, width=width, tiles=tiles)
        source.sizes(nan_as_zero=int(attributes["nan_as_zero"]))

        def column_of(name: str, column: str) -> tuple[str, str, str]:
            address = f"{name} + {name}_batch + query * {name}_row + ({column}) * {name}_step"
            return address, f"{name}_row", "queries - query"

        yield spread(
            source,
            _ATTENTION,
            dims.product(outer) * tiles,
            team,
            Vector=vectors.name,
            Element=scalar_name(q.dtype),
            shared="local" if team else "",
            barrier="barrier(CLK_LOCAL_MEM_FENCE);" if team else "",
            locate=source.locate("batch", outer, {name: view.strides[:-2] for name, view in views.items()}),
            scale=source.literal(attributes["scale"], q.dtype if q.dtype == dtypes.FLOAT64 else dtypes.FLOAT32),
            load_query=vectors.load(*column_of("q", "n / VECTORS")),
            key_element=vectors.element("line[r][at * k_step]"),
            value_element=vectors.element("line[r][at * values_row]"),
            add_mask=_ADD_MASK.format(vectors.load(*column_of("mask", "first_key + n / VECTORS"))) if masks else "",
            store=vectors.store("result", *column_of("out", "n / VECTORS")),
        )
