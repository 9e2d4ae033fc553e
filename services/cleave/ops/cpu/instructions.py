"""The records and sizes that Python and the kernels agree on.

A record is a row of 64-bit words, one for each field. A count of rows is given by its address, so that one
recorded program serves batches of any size.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

# In Python these fields hold a `Region` or None; in a kernel they are pointers.
FloatsAt: TypeAlias = Annotated[Any, "float32"]
IntsAt: TypeAlias = Annotated[Any, "int32"]
WordsAt: TypeAlias = Annotated[Any, "int64"]

INSTRUCTION_WORDS = 24  # the operation's number, then its record
LANES = 16  # floats in a vector on every CPU; narrower CPUs take it in parts, and so get the same bits

# A matrix is packed as panels of PANEL outputs, each a run of slabs of SLAB inputs.
PANEL = 32
SLAB = 32
FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 = range(5)
SLAB_BYTES = (4096, 2048, 2048, 64 + 1024, 128 + 512)
BAND = 96  # the most rows that are multiplied with a panel while it is in the cache

PAGE = 16  # tokens whose values [PAGE, head size] and then keys [head size, PAGE] lie together, for one head
RANGE = 256  # attention sums over keys in ranges of this many, counted from position 0
QUERIES = 48  # the most queries that share one reading of the keys and values
MAX_HEAD_SIZE = 512

LORA_ROWS = 16  # the most rows that share one reading of an adapter

SCRATCH_FLOATS = 96 * 1024  # each thread's own
FUNCTIONS = ("add", "silu", "gelu", "gelu_tanh", "quick_gelu")


class BatchRecord(NamedTuple):
    """A `Batch`."""

    rows: int
    output_count: int
    sequences: int
    table_width: int
    media_count: int
    token_ids: IntsAt
    positions: IntsAt
    starts: IntsAt
    block_tables: IntsAt
    output_rows: IntsAt
    rotary_positions: IntsAt
    media_rows: IntsAt
    media: FloatsAt
    lora_tiles: int
    lora_plan: WordsAt  # [tiles, 3] the first row, the rows, and the address of their adapter's `LoraLayer`s


class Embed(NamedTuple):
    batch: WordsAt
    table: WordsAt
    form: int
    width: int
    scale: float
    y: FloatsAt


class Select(NamedTuple):
    rows: WordsAt
    batch: WordsAt
    x: FloatsAt
    width: int
    y: FloatsAt


class Norm(NamedTuple):
    """Layer norm when there is a bias, else RMS norm."""

    rows: WordsAt
    width: int
    x: FloatsAt
    weight: FloatsAt
    bias: FloatsAt
    eps: float
    y: FloatsAt


class Apply(NamedTuple):
    """`Ops.elementwise`."""

    rows: WordsAt
    function: int  # its index in FUNCTIONS
    x: FloatsAt
    other: FloatsAt
    pitch: int  # floats from one row of the operands to the next
    scalar: float
    width: int
    y: FloatsAt


class Pack(NamedTuple):
    """Cuts rows into bands and lays them out for `Matmul`."""

    ends: WordsAt  # [groups] where the rows of each matrix of a stack end
    groups: int
    sources: IntsAt  # which row of x each row is; None for itself
    x: FloatsAt
    width: int
    form: int  # of the weights
    plan: WordsAt
    tiles: FloatsAt


class Matmul(NamedTuple):
    plan: WordsAt
    tiles: FloatsAt
    weights: WordsAt
    matrices: int
    form: int
    slabs: int
    width: int  # of y
    bias: FloatsAt
    y: FloatsAt


class LoraLayer(NamedTuple):
    """An adapter's updates of one linear layer. Their ranks lie end to end."""

    groups: int  # of LANES ranks
    a: FloatsAt  # [groups, inputs, LANES]
    updates: int
    each: WordsAt  # a `LoraUpdate` for each


class LoraUpdate(NamedTuple):
    first_output: int
    outputs: int
    first_rank: int
    rank: int
    b: FloatsAt  # [outputs / LANES, rank, LANES]


class Shrink(NamedTuple):
    """hidden = x a', for the rows that have an adapter."""

    batch: WordsAt
    layer: int
    x: FloatsAt
    inputs: int
    hidden: FloatsAt
    rank: int  # the width of `hidden`


class Expand(NamedTuple):
    """y += hidden b'"""

    batch: WordsAt
    layer: int
    hidden: FloatsAt
    rank: int
    y: FloatsAt
    width: int


class ExpertLora(NamedTuple):
    """Adds to each slot of `y` the update of its expert, in the adapter of its row."""

    batch: WordsAt
    layer: int  # of the first expert
    first: int  # expert that this rank holds; the slots of `x` and `y` count from its first
    experts: int
    top_k: int
    slots: IntsAt  # [rows, top_k] from `MoeSort`, as are
    ends: WordsAt
    routed: int  # whether `x` has the batch's rows, and not slots
    x: FloatsAt
    inputs: int
    y: FloatsAt
    width: int


class RopeTable(NamedTuple):
    """Each row's cosines and then sines, of `angles` if given, else of its position times `frequencies`."""

    batch: WordsAt
    pairs: int
    angles: FloatsAt
    frequencies: FloatsAt
    axes: IntsAt
    scale: float
    y: FloatsAt


class Pages(NamedTuple):
    """One layer's keys and values, and the shape of the attention that reads them."""

    batch: WordsAt
    memory: WordsAt
    layer_offset: int  # bytes
    block_bytes: int
    block_shift: int  # a block holds 2 ** block_shift tokens
    element_bytes: int  # 2 or 4
    heads: int
    kv_heads: int
    head_size: int


class WriteKV(NamedTuple):
    """Norms, applies RoPE, and writes out queries, keys and values."""

    rows: WordsAt
    pages: WordsAt
    qkv: FloatsAt
    query_norm: FloatsAt
    key_norm: FloatsAt
    eps: float
    cos_sin: FloatsAt
    interleaved: int
    scale: float
    queries: FloatsAt


class Attend(NamedTuple):
    pages: WordsAt
    queries: FloatsAt
    causal: int
    plan: WordsAt
    partials: FloatsAt
    partial_floats: int
    y: FloatsAt
    bias: FloatsAt  # [heads, 2 * reach + 1]
    reach: int


class Merge(NamedTuple):
    """Joins the ranges' partial results, if `Attend` gave them to several threads."""

    pages: WordsAt
    causal: int
    plan: WordsAt
    partials: FloatsAt
    y: FloatsAt


class MoeRoute(NamedTuple):
    rows: WordsAt
    logits: FloatsAt
    experts: int
    top_k: int
    normalize: int
    bias: FloatsAt
    serves: FloatsAt
    batch: WordsAt
    chosen: IntsAt  # [rows, top k] experts, or -1
    weights: FloatsAt


class MoeSort(NamedTuple):
    """Gives every choice a slot, with each expert's slots together."""

    rows: WordsAt
    experts: int
    top_k: int
    chosen: IntsAt  # the experts are replaced by the slots
    ends: WordsAt
    sources: IntsAt


class MoeCombine(NamedTuple):
    rows: WordsAt
    top_k: int
    slots: IntsAt
    weights: FloatsAt
    x: FloatsAt
    width: int
    y: FloatsAt


OPERATIONS = (
    Embed, Select, Apply, Norm, Pack, Matmul, RopeTable, WriteKV, Attend, Merge, MoeRoute, MoeSort, MoeCombine,
    Shrink, Expand, ExpertLora,
)  # fmt: skip


class TeamRecord(NamedTuple):
    """A worker's threads, and its place among the workers that share its cores."""

    threads: int
    cores: int
    state: WordsAt  # [threads + 1, THREAD_WORDS] the last row is common to all
    scratch: FloatsAt
    board: WordsAt  # [SEATS, SEAT_WORDS], shared between processes
    seat: int
    clock: int  # the id of the monotonic clock


THREAD_WORDS = 48
SEATS = 64
SEAT_WORDS = 8
BUSY_UNTIL, DECODES = range(2)  # a seat's words
START, RUN, HELP, STOP = range(4)  # the commands of the kernels' one entry point
ENTRY = "cleave_kernels"
