"""Sampling and scoring, with no sort of the vocabulary.

A row is cut into tiles by the vocabulary's size alone, and whatever lands in an order that may vary is added up as
integers, so a row's bits depend on nothing else. Each token has a key that orders it by logit and then by lowest id.

    adjust  (tiles, rows)  applies biases, penalties and the mask; keeps the best key of each of a tile's lanes
    survey  (rows)         finds the best key, and from the lanes a bound that the top k are above
    weigh   (tiles, rows)  sums each tile's weights, and gathers the keys above the bound: a few more than k
    draw    (rows)         picks among the gathered keys, or without top-k picks a tile and then a token in it
    report  (rows)         after the first three have run again on the logits to be scored

Orders and results are rows of float64, which holds a key or an address exactly.
"""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import begin, jit

# An order's fields. An address of 0 or an offset of -1 is something absent; the offsets count words of `orders`.
SOURCE, ROW, BIAS, FACTORS, PENALTIES, MASK, SCALE, FLOOR, TOP_K, TOP_P, UNIFORM = map(tl.constexpr, range(11))
FORCED, REPLACED, REPLACED_COUNT, REPLACEMENT, SLOT, ORDER_WORDS = map(tl.constexpr, range(11, 17))
# A result's fields. After them come pairs of a key and its logprob, in any order.
TOKEN, WAS_REPLACED, PEAK, LOGPROB, RANK, TOP_COUNT, RESULT_WORDS = map(tl.constexpr, range(7))
# What one kernel leaves for the next about a row, as integers.
_BEST, _BOUND, _GATHERED, _TOKEN, NOTE_WORDS = map(tl.constexpr, range(5))

LANES = tl.constexpr(32)
ID_BITS = tl.constexpr(20)
LAST_ID = tl.constexpr(2**20 - 1)
_LEAST_KEY = tl.constexpr(-(2**51))
_WHOLE_WEIGHT = tl.constexpr(2.0**40)  # the best token's, as an integer
_INFINITY = tl.constexpr(float("inf"))
_PIVOTS = tl.constexpr(16)
_BLOCK = tl.constexpr(512)  # keys at a time


@jit
def _integer(order: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(order + FIELD).to(tl.int64)


@jit
def _real(order: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(order + FIELD).to(tl.float32)


@jit
def _floats(address: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(tl.float32))
    if VOCAB % 4 == 0:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@jit
def _key(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """NaN counts as infinity."""
    bits = tl.where(logit == logit, logit, _INFINITY).to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << ID_BITS) + (LAST_ID - token)


@jit
def _logit(key: tl.tensor) -> tl.tensor:
    signed = (key >> ID_BITS).to(tl.int32)
    size = tl.abs(signed).to(tl.float32, bitcast=True)
    return tl.where(signed < 0, -size, size)


@jit
def _token(key: tl.tensor) -> tl.tensor:
    return LAST_ID - (key & LAST_ID)


@jit
def _weight(logit: tl.tensor, peak: tl.tensor, scale: tl.tensor, floor: tl.tensor) -> tl.tensor:
    scaled = (logit - peak) * scale
    return tl.where(scaled < floor, 0.0, tl.exp(scaled))


@jit
def _amount(key: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A key's weight as an integer."""
    return (tl.exp((_logit(key) - peak) * scale) * _WHOLE_WEIGHT).to(tl.int64)


@jit
def _search(
    keys: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    need: tl.tensor,
    peak: tl.tensor | None,
    scale: tl.tensor | None,
    SLACK: tl.constexpr = 0,
    DEPTH: tl.constexpr = 2,
) -> tl.tensor:
    """The bound, from `low` up, that keeps the fewest keys whose amounts reach `need`, or up to `SLACK` keys more.

    Without a peak, it is their number that must reach `need`.
    """
    # In this shape each warp takes one pivot and all the keys, so that no sum has to cross warps.
    index = tl.arange(0, _PIVOTS)
    places = tl.zeros([_PIVOTS, 1, 1], tl.int32) + tl.arange(0, DEPTH)[None, :, None] * 64 + tl.arange(0, 64)
    high = best + 1
    over_low, over_high = tl.full([], 2**30, tl.int32), tl.full([], 0, tl.int32)
    while over_low - over_high > 1 + SLACK:
        step = (high - low + (_PIVOTS - 1)) // _PIVOTS
        pivots = low + step * index
        counts, amounts = tl.zeros([_PIVOTS, 64], tl.int32), tl.zeros([_PIVOTS, 64], tl.int64)
        for first in range(0, count, DEPTH * 64):
            key = tl.load(keys + first + places, first + places < count, _LEAST_KEY - 1)
            over = key >= pivots[:, None, None]
            counts += tl.sum(over.to(tl.int32), 1)
            if peak is not None:
                amounts += tl.sum(tl.where(over, _amount(key, peak, scale), 0), 1)
        over_pivots = tl.sum(counts, 1)
        reached = ((over_pivots if peak is None else tl.sum(amounts, 1)) >= need) | (index == 0)
        low = tl.max(tl.where(reached, pivots, low))
        high = low + step
        over_low = tl.min(tl.where(reached, over_pivots, over_low))
        over_high = tl.max(tl.where(reached, over_high, over_pivots))
    return low


@jit
def _tail(
    keys: tl.tensor, count: tl.tensor, low: tl.tensor, best: tl.tensor, peak: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The least of the keys from `low` up, and the sum of their amounts."""
    places = tl.arange(0, _BLOCK)
    least, amounts = tl.zeros([_BLOCK], tl.int64) + best, tl.zeros([_BLOCK], tl.int64)
    for first in range(0, count, _BLOCK):
        key = tl.load(keys + first + places, first + places < count, _LEAST_KEY - 1)
        least = tl.where(key >= low, tl.minimum(least, key), least)
        amounts += tl.where(key >= low, _amount(key, peak, scale), 0)
    return tl.min(least), tl.sum(amounts)


@jit
def _invert(weights: tl.tensor, uniform: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The entry that `uniform` falls in, never one of weight 0; its weight; and how far into it."""
    index = tl.arange(0, weights.shape[0])
    sums = tl.where(weights > 0, tl.cumsum(weights.to(tl.float64)), -1.0)
    total = tl.max(sums)
    target = tl.minimum(tl.maximum(uniform, 0.0) * total, total)
    picked = tl.min(tl.where(sums >= target, index, weights.shape[0] - 1))
    weight = tl.max(tl.where(index == picked, weights, 0.0))
    return picked, weight, 1 - (tl.max(tl.where(index == picked, sums, 0.0)) - target) / weight


@jit
def _above(
    logits: tl.tensor,
    lanes: tl.tensor,
    bar: tl.tensor,
    peak: tl.tensor | None,
    scale: tl.tensor | None,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """For each tile, the sum of its weights over `bar`; or without a peak, the number of its logits over `bar`."""
    WIDTH: tl.constexpr = min(TILE, 8192 // TILES)
    tiles = tl.arange(0, TILES)[:, None]
    bests = tl.load(lanes + tiles * LANES + tl.arange(0, LANES)[None, :], tiles * TILE < VOCAB, 0)
    tops = _logit(tl.max(bests, 1))[:, None]
    if peak is not None:
        tops = tl.exp((tops - peak) * scale)
    worth_reading = tops > bar
    sums = tl.zeros([TILES, WIDTH], tl.float32)
    for first in range(0, TILE, WIDTH):
        tokens = tiles * TILE + first + tl.arange(0, WIDTH)[None, :]
        x = tl.load(logits + tokens, worth_reading & (tokens < VOCAB), -_INFINITY)
        if peak is None:
            sums += (x > bar).to(tl.float32)
        else:
            x = tl.exp((x - peak) * scale)
            sums += tl.where(x > bar, x, 0.0)
    return tl.sum(sums, 1)


@jit
def fill(table: tl.tensor, value: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> None:
    begin()
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(table + tokens, value, tokens < VOCAB)


@jit
def edit(orders: tl.tensor, offset: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    """Carries out `count` pairs of an address and the float32 to put there."""
    begin()
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    pairs, real = orders + offset + 2 * index, index < count
    targets = tl.load(pairs, real, 0).to(tl.int64).to(tl.pointer_type(tl.float32))
    tl.store(targets, tl.load(pairs + 1, real, 0).to(tl.float32), real)


@jit
def adjust(
    orders: tl.tensor, first: tl.tensor, lanes: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr
) -> None:
    """From the logits at SOURCE to those at ROW, which is the same place where nothing changes them."""
    begin()
    tile, row = tl.program_id(0), tl.program_id(1)
    order = orders + (first + row) * ORDER_WORDS
    source, target = _integer(order, SOURCE), _integer(order, ROW)
    if source != 0:
        tokens = tile * TILE + tl.arange(0, TILE // LANES)[:, None] * LANES + tl.arange(0, LANES)[None, :]
        real = tokens < VOCAB
        x = tl.load(_floats(source, VOCAB) + tokens, real, -_INFINITY)
        if target != source:
            bias, factors, penalties = _integer(order, BIAS), _integer(order, FACTORS), _integer(order, PENALTIES)
            x += tl.load(_floats(bias, VOCAB) + tokens, real & (bias != 0), 0.0)
            factor = tl.load(_floats(factors, VOCAB) + tokens, real & (factors != 0), 1.0)
            x = tl.where(x > 0, tl.div_rn(x, factor), x * factor)
            x -= tl.load(_floats(penalties, VOCAB) + tokens, real & (penalties != 0), 0.0)
            mask = _integer(order, MASK)
            words = (orders + mask).to(tl.pointer_type(tl.int32))
            bits = tl.load(words + (tokens >> 5), real & (mask >= 0), -1)
            x = tl.where(((bits >> (tokens & 31)) & 1) != 0, x, -_INFINITY)
            tl.store(_floats(target, VOCAB) + tokens, x, real)
        tl.store(lanes + (row * TILES + tile) * LANES + tl.arange(0, LANES), tl.max(_key(x, tokens), 0))


@jit
def survey(
    orders: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    notes: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    begin()
    COUNT: tl.constexpr = (VOCAB + TILE - 1) // TILE * LANES
    row = tl.program_id(0)
    order, note = orders + (first + row) * ORDER_WORDS, notes + row * NOTE_WORDS
    if _integer(order, SOURCE) != 0:
        lanes += row * TILES * LANES
        places = tl.arange(0, TILES * LANES)
        best = tl.max(tl.load(lanes + places, places < COUNT, _LEAST_KEY))
        bound, top_k = tl.full([], _LEAST_KEY, tl.int64), _integer(order, TOP_K)
        # The lanes' best keys are the row's too, so the k-th largest of them is at most the row's k-th largest.
        if (top_k > 0) & (top_k <= COUNT):
            bound = _search(lanes, COUNT, bound, best, top_k, None, None, SLACK=64, DEPTH=8)
        tl.store(note + _BEST, best)
        tl.store(note + _BOUND, bound)
        tl.store(note + _GATHERED, 0)


@jit
def weigh(
    orders: tl.tensor,
    first: tl.tensor,
    notes: tl.tensor,
    masses: tl.tensor,
    gathered: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    begin()
    tile, row = tl.program_id(0), tl.program_id(1)
    order, note = orders + (first + row) * ORDER_WORDS, notes + row * NOTE_WORDS
    scale, floor = _real(order, SCALE), _real(order, FLOOR)
    if scale != 0:
        tokens = tile * TILE + tl.arange(0, TILE)
        x = tl.load(_floats(_integer(order, ROW), VOCAB) + tokens, tokens < VOCAB, -_INFINITY)
        peak = _logit(tl.load(note + _BEST))
        tl.store(masses + row * TILES + tile, tl.sum(_weight(x, peak, scale, floor)))
        if _integer(order, TOP_K) > 0:
            key = _key(x, tokens)
            chosen = (key >= tl.load(note + _BOUND)) & ((x - peak) * scale >= floor) & (tokens < VOCAB)
            places = tl.atomic_add(note + _GATHERED + tl.zeros_like(tokens), 1, chosen, sem="relaxed")
            tl.store(gathered + row * VOCAB + places, key, chosen)


@jit
def _draw_gathered(order: tl.tensor, note: tl.tensor, keys: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Inverts the cumulative weights, best first."""
    count, peak, scale = tl.load(note + _GATHERED).to(tl.int32), _logit(best), _real(order, SCALE)
    low = _search(keys, count, tl.load(note + _BOUND), best, _integer(order, TOP_K), None, None)
    low, total = _tail(keys, count, low, best, peak, scale)
    top_p = tl.load(order + TOP_P)
    if top_p < 1:
        edge = _search(keys, count, low, best, (top_p * total).to(tl.int64) + 1, peak, scale)
        edge, total = _tail(keys, count, edge, best, peak, scale)
        # With the last token of the nucleus come all that are as likely.
        low, total = _tail(keys, count, tl.maximum(low, edge >> ID_BITS << ID_BITS), best, peak, scale)
    need = tl.minimum((tl.load(order + UNIFORM) * total).to(tl.int64) + 1, total)
    key, total = _tail(keys, count, _search(keys, count, low, best, need, peak, scale), best, peak, scale)
    return _token(key)


@jit
def _draw_tiled(
    order: tl.tensor,
    lanes: tl.tensor,
    masses: tl.tensor,
    peak: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Inverts the cumulative weights by id.

    A token is in the nucleus if the likelier ones do not fill it. If they do, it draws again among them alone.
    """
    logits, scale, floor = _floats(_integer(order, ROW), VOCAB), _real(order, SCALE), _real(order, FLOOR)
    top_p, uniform = tl.load(order + TOP_P), tl.load(order + UNIFORM)
    tiles = tl.arange(0, TILES)
    mass = tl.load(masses + tiles, tiles * TILE < VOCAB, 0.0)
    nucleus, seed = top_p * tl.sum(mass), uniform.to(tl.int64, bitcast=True)
    token, attempt, bar = tl.full([], -1, tl.int32), tl.full([], 0, tl.int32), tl.full([], 0, tl.float32)
    while token < 0:
        tile, _mass, within = _invert(mass, uniform)
        tokens = tile * TILE + tl.arange(0, TILE)
        weights = _weight(tl.load(logits + tokens, tokens < VOCAB, -_INFINITY), peak, scale, floor)
        place, bar, _within = _invert(tl.where(weights > bar, weights, 0.0), within)
        token = tile * TILE + place
        if (top_p < 1) & (bar < 1):
            mass = _above(logits, lanes, bar, peak, scale, VOCAB, TILE, TILES)
            if tl.sum(mass) >= nucleus:
                token, attempt = tl.full([], -1, tl.int32), attempt + 1
                uniform = tl.randint(seed, attempt).to(tl.uint32, bitcast=True).to(tl.float64) * 2.0**-32
    return token.to(tl.int64)


@jit
def draw(
    orders: tl.tensor,
    lanes: tl.tensor,
    notes: tl.tensor,
    masses: tl.tensor,
    gathered: tl.tensor,
    drawn: tl.tensor,
    results: tl.tensor,
    pitch: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Always gives a token of the vocabulary, as the next step may embed it before the host has seen a bad PEAK."""
    begin()
    row = tl.program_id(0)
    order, note, result = orders + row * ORDER_WORDS, notes + row * NOTE_WORDS, results + row * pitch
    token, peak, replaced = _integer(order, FORCED), tl.full([], 0, tl.float32), tl.full([], 0, tl.int32)
    if token < 0:
        best = tl.load(note + _BEST)
        token, peak = _token(best), _logit(best)
        if (_real(order, SCALE) != 0) & (tl.abs(peak) < _INFINITY):
            if _integer(order, TOP_K) > 0:
                token = _draw_gathered(order, note, gathered + row * VOCAB, best)
            else:
                token = _draw_tiled(order, lanes + row * TILES * LANES, masses + row * TILES, peak, VOCAB, TILE, TILES)
        for index in range(_integer(order, REPLACED_COUNT).to(tl.int32)):
            replaced |= (_integer(orders + _integer(order, REPLACED) + index, 0) == token).to(tl.int32)
        token = tl.where(replaced != 0, _integer(order, REPLACEMENT), token)
    slot = _integer(order, SLOT)
    tl.store(drawn + slot, token.to(tl.int32), slot >= 0)
    tl.store(note + _TOKEN, token)
    tl.store(result + TOKEN, token.to(tl.float64))
    tl.store(result + WAS_REPLACED, replaced.to(tl.float64))
    tl.store(result + PEAK, peak.to(tl.float64))


@jit
def report(
    orders: tl.tensor,
    first: tl.tensor,
    lanes: tl.tensor,
    notes: tl.tensor,
    masses: tl.tensor,
    gathered: tl.tensor,
    results: tl.tensor,
    pitch: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """The drawn token's logprob and rank, and the TOP_K likeliest tokens."""
    begin()
    row = tl.program_id(0)
    order, note, result = orders + (first + row) * ORDER_WORDS, notes + row * NOTE_WORDS, results + row * pitch
    if _integer(order, SOURCE) != 0:
        logits, scale, best = _floats(_integer(order, ROW), VOCAB), _real(order, SCALE), tl.load(note + _BEST)
        tiles, peak = tl.arange(0, TILES), _logit(best)
        log_total = tl.log(tl.sum(tl.load(masses + row * TILES + tiles, tiles * TILE < VOCAB, 0.0)))
        own, likelier = tl.load(logits + tl.load(note + _TOKEN)), tl.full([], 0, tl.float32)
        if own < peak:
            likelier = tl.sum(_above(logits, lanes + row * TILES * LANES, own, None, None, VOCAB, TILE, TILES))
        tl.store(result + LOGPROB, ((own - peak) * scale - log_total).to(tl.float64))
        tl.store(result + RANK, likelier.to(tl.float64) + 1)

        keys, count = gathered + row * VOCAB, tl.load(note + _GATHERED).to(tl.int32)
        low = _search(keys, count, tl.load(note + _BOUND), best, _integer(order, TOP_K), None, None)
        places, written = tl.arange(0, _BLOCK), tl.full([], 0, tl.int32)
        for start in range(0, count, _BLOCK):
            key = tl.load(keys + start + places, start + places < count, _LEAST_KEY - 1)
            kept = key >= low
            pairs = result + RESULT_WORDS + 2 * (written + tl.cumsum(kept.to(tl.int32)) - 1)
            tl.store(pairs, key.to(tl.float64), kept)
            tl.store(pairs + 1, ((_logit(key) - peak) * scale - log_total).to(tl.float64), kept)
            written += tl.sum(kept.to(tl.int32))
        tl.store(result + TOP_COUNT, written.to(tl.float64))
