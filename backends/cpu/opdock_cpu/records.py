"""The words that planning, loop nests and generated code pass to each other.

While planning, a field holds a number, a `Dim`, an `Address`, an array, or a record or list that it points to. In a
command table each has become one int64. Strides count bytes.
"""

from typing import Any, NamedTuple, TypeAlias

Word: TypeAlias = Any

# An address in a table is an offset, with the number of its base in the top bits. A run's frame lists the bases:
# zero, the workspace, and then the buffers. So a table is never written, and any number of runs can share it.
OFFSET_BITS = 48
ABSOLUTE, WORKSPACE, FIRST_BUFFER = range(3)

MAX_OPERANDS = 16


class Command(NamedTuple):
    nest: Word
    record: Word
    tasks: Word
    rounds: Word  # all the tasks of one round finish before the next starts


class Segment(NamedTuple):
    """The commands of one native call."""

    pool: Word
    commands: Word
    first: Word
    stop: Word
    threads: Word
    scratch: Word  # where the first thread's starts in the workspace
    scratch_bytes: Word


class Task(NamedTuple):
    """What a loop nest is called with."""

    record: Word
    number: Word
    frame: Word
    scratch: Word
    worker: Word
    is_last: Word  # of those that were dealt to this worker
    round: Word


class Fault(NamedTuple):
    """The start of the workspace."""

    happened: Word
    culprit: Word
    size: Word


class Space(NamedTuple):
    """Matrices walked in step, whose rows may lie along several axes, innermost first."""

    rank: Word
    sizes: Word
    count: Word
    operands: Word  # for each: its address, its column stride, and its stride along each axis


class Map(NamedTuple):
    code: Word
    parameters: Word
    space: Word
    rows: Word
    columns: Word
    rows_per_task: Word
    columns_per_task: Word


class Maps(NamedTuple):
    """Small maps that need no barrier between them. Each has a first task, a number of tasks, and its record."""

    count: Word
    entries: Word


class Taps(NamedTuple):
    count: Word
    offsets: Word  # a list, or else the step from one to the next
    pixel_step: Word
    tap_weights_step: Word = 0
    pixel_weights_step: Word = 0


class Planes(NamedTuple):
    """The strides of a Winograd transform: in the image, and between the 16 matrices."""

    line: Word
    pixel: Word
    plane: Word


class Tiler(NamedTuple):
    """A tile generator's code and geometry."""

    code: Word
    rows: Word
    lanes: Word
    width: Word  # of a panel, in columns
    word: Word  # the bytes in one sum, and in the inputs of one step along the depth


class Tiles(NamedTuple):
    """`sums[rows, vectors] (+)= left[rows, taps * depth] @ panel[taps * depth, vectors]`."""

    rows: Word
    vectors: Word
    starts: Word  # of each row of `left`
    left: Word  # added to each start
    left_step: Word
    taps: Word  # offsets that are added too, one after another
    tap_count: Word
    depth: Word
    panel: Word
    panel_step: Word
    sums: Word
    sums_step: Word
    accumulates: Word
    upcoming: Word  # what to prefetch
    upcoming_step: Word


class Product(NamedTuple):
    tiler: Word
    left: Word
    right: Word  # a row for each matrix of the batch
    right_step: Word
    pack: Word  # code that copies a block of `right` into a panel, or 0 if it is in panels already
    epilogue: Word
    outputs: Word
    interleaved: Word  # how many matrices lie side by side in each row, as a convolution's groups do
    rows: Word
    columns: Word
    rows_per_task: Word
    columns_per_task: Word
    taps: Word
    tap_count: Word
    taps_per_block: Word
    depth: Word
    depth_per_block: Word
    following: Word  # for each worker, the weights that it will need first in the next command that has any


class Winograd(NamedTuple):
    tiler: Word
    split: Word  # code for the transform of the input
    join: Word  # and of the output
    patches: Word  # a row for each 4 x 4 patch of the input
    line: Word
    pixel: Word
    weights: Word
    weight_steps: Word  # of int16 weights: for each plane and column
    epilogue: Word
    outputs: Word
    height: Word
    width: Word
    channels: Word
    depth: Word  # the channels, in words
    rows: Word
    columns: Word
    rows_per_task: Word
    columns_per_task: Word
    following: Word


class Attention(NamedTuple):
    tiler: Word
    transpose: Word
    weigh: Word
    add_block: Word  # or 0, if the products are on floats and add up by themselves
    finish: Word
    # A row for each head: of the output, Q, K, V and the mask, then of the steps in which Q, K and V are quantised.
    # The column strides lead to the next token.
    heads: Word
    feature_step: Word  # in V
    mask_key_step: Word
    transposes_mask: Word
    head_count: Word
    parts: Word  # of the queries: a thread takes one part of every head, as it took those rows in the steps before
    panels_per_part: Word
    queries: Word
    keys: Word
    keys_per_block: Word
    keys_per_word: Word
    depth: Word  # in words
    width: Word


class Weighing(NamedTuple):
    """One block of keys in a softmax that runs down the columns."""

    scores: Word
    running: Word
    outputs: Word
    step: Word  # between the rows of those three
    columns: Word
    width: Word
    keys: Word
    is_first: Word
    steps: Word  # of quantisation, for each row
    mask: Word
    mask_step: Word


class Lookup(NamedTuple):
    """`target[outer, n] = source[outer, indices[n]]`, on items of `item_bytes`."""

    target: Word
    source: Word
    indices: Word
    index_bytes: Word
    index_count: Word
    size: Word
    item_bytes: Word
    items: Word
    items_per_task: Word


class Scatter(NamedTuple):
    """`target[indices[n]]` takes in `updates[n]`, on `rows` rows of `width` elements."""

    code: Word
    target: Word
    indices: Word
    updates: Word
    count: Word
    rows: Word
    width: Word
    culprit: Word = 0


class Selection(NamedTuple):
    target: Word
    source: Word
    item_bytes: Word
    infinity: Word  # its bits, or 0 for integers
    flips: Word  # the bits to invert, so that a better element has a higher key
    rows: Word
    columns: Word
    kept: Word
    rows_per_task: Word


class Recurrence(NamedTuple):
    code: Word
    products: Word
    weights: Word  # `[blocks, hidden, gates, block]`
    bias: Word
    initial: Word
    states: Word
    batch: Word
    hidden: Word
    gates: Word
    kinds: Word
    block: Word
    blocks_per_task: Word
    tile_rows: Word


class Cells(NamedTuple):
    """The block of hidden units from `unit` on, in some rows of one step."""

    rows: Word
    unit: Word
    hidden: Word
    weights: Word
    bias: Word
    products: Word
    before: Word
    after: Word
    kind_step: Word  # from the hidden state to the cell state
    sums: Word


class Resampling(NamedTuple):
    """From one tap to the next in the tables, and from one position to the next in the source."""

    taps: Word
    length: Word
    size: Word
    source_step: Word
