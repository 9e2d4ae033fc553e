"""Runs a program on a worker's threads.

Thread 0, the caller, leads. It deals each phase's items out in runs; a thread that has finished its own run takes
from the others. A phase ends when its items are done, not when every thread has come by, so a helper that the
system has put aside delays nobody unless it holds an item. Waiting threads fetch the weights that come next,
spin briefly and then sleep.
"""

from numba import types

from cleave.ops.cpu.instructions import (
    BUSY_UNTIL,
    DECODES,
    HELP,
    INSTRUCTION_WORDS,
    OPERATIONS,
    PANEL,
    RUN,
    SCRATCH_FLOATS,
    SEAT_WORDS,
    SEATS,
    SLAB_BYTES,
    START,
    THREAD_WORDS,
    Matmul,
    TeamRecord,
)
from cleave.ops.cpu.kernels.code import LINE
from cleave.ops.cpu.kernels.dispatch import plan, work
from cleave.ops.cpu.kernels.language import (
    INT,
    WORDS,
    Pointer,
    address,
    atomic_add,
    atomic_load,
    exchange,
    kernel,
    native,
    parts,
    prefetch,
    publish,
    reader,
    words_at,
)
from cleave.ops.cpu.kernels.matmul import read_matmul
from cleave.ops.cpu.kernels.tiles import relax

# A thread's words, and the common ones. Those that different threads write are a cache line apart.
LEFT, END, ASLEEP, MUTEX, CONDITION, TIME = 0, 1, 8, 16, 24, 40
FETCHING, CURSOR, LIMIT = 42, 43, 44
PHASE, INSTRUCTION, DEALT, STOPPED, ACTIVE, UNDONE, NEXT_LOOK = 0, 1, 2, 3, 8, 16, 24
COMING, PANELS, PANEL_BYTES = 32, 33, 34

MATMUL = OPERATIONS.index(Matmul)
AHEAD_BYTES = 1 << 18  # fits in the second level of cache

# Nanoseconds.
SPIN = 100_000
LOOK_EVERY = 500_000  # at the board
BUSY_LEASE = 100_000_000  # renewed all through a program, so a worker that dies or freezes gives its cores up
LINGER = 15_000_000  # after a program, while the worker samples and makes up its next step

clock_gettime = native("clock_gettime", types.int32, types.int32, WORDS)
mutex_init = native("pthread_mutex_init", types.int32, WORDS, INT)
condition_init = native("pthread_cond_init", types.int32, WORDS, INT)
lock = native("pthread_mutex_lock", types.int32, WORDS)
unlock = native("pthread_mutex_unlock", types.int32, WORDS)
wait = native("pthread_cond_wait", types.int32, WORDS, WORDS)
signal = native("pthread_cond_signal", types.int32, WORDS)
read_team = reader(TeamRecord)


@kernel
def words_of(team: TeamRecord, thread: int) -> Pointer:
    return team.state + thread * THREAD_WORDS


@kernel
def now(team: TeamRecord, own: Pointer) -> int:
    clock_gettime(team.clock, own + TIME)
    time: int = own[TIME] * 1_000_000_000 + own[TIME + 1]
    return time


@kernel
def foresee(team: TeamRecord, instruction: Pointer, count: int) -> None:
    """Says which matrix the first matmul among `count` instructions reads, if that is known."""
    common = words_of(team, team.threads)
    for index in range(count):
        words = instruction + INSTRUCTION_WORDS * index
        if words[0] == MATMUL:
            op = read_matmul(words + 1)
            if op.matrices == 1 and common[COMING] != address(op.weights):
                common[PANELS], common[PANEL_BYTES] = parts(op.width, PANEL), op.slabs * SLAB_BYTES[op.form]
                publish(common + COMING, address(op.weights))
            return


@kernel
def fetch_ahead(team: TeamRecord, thread: int) -> bool:
    """Fetches a little more of this thread's part of the coming matrix, unless it has enough."""
    common, own = words_of(team, team.threads), words_of(team, thread)
    matrix = atomic_load(common + COMING)
    if matrix != own[FETCHING]:
        active, panels = common[ACTIVE], common[PANELS]
        start = matrix + panels * thread // active * common[PANEL_BYTES]
        own[FETCHING], own[CURSOR] = matrix, start
        own[LIMIT] = start + min(AHEAD_BYTES, panels // active * common[PANEL_BYTES])
    if own[CURSOR] >= own[LIMIT]:
        return False
    for line in range(16):
        prefetch(own[CURSOR] + line * LINE)
    own[CURSOR] += 16 * LINE
    return True


@kernel
def await_change(team: TeamRecord, thread: int, word: Pointer, seen: int, spin: int) -> None:
    """Returns once `word` has left `seen` and, if this thread fell asleep, someone has woken it."""
    own = words_of(team, thread)
    deadline = now(team, own) + spin
    while now(team, own) < deadline:
        for _ in range(16):
            if atomic_load(word) != seen:
                return
            if not fetch_ahead(team, thread):
                relax()
    lock(own + MUTEX)
    exchange(own + ASLEEP, 1)
    while atomic_load(own + ASLEEP) and atomic_load(word) == seen:
        wait(own + CONDITION, own + MUTEX)
    publish(own + ASLEEP, 0)
    unlock(own + MUTEX)


@kernel
def wake(other: Pointer) -> None:
    if atomic_load(other + ASLEEP) and exchange(other + ASLEEP, 0):
        lock(other + MUTEX)  # the sleeper holds it until it really waits
        unlock(other + MUTEX)
        signal(other + CONDITION)


@kernel
def share_cores(team: TeamRecord) -> None:
    """Says on the board that this worker is busy, and takes its share: an equal one, with spare cores to decode."""
    common, time = words_of(team, team.threads), now(team, team.state)
    if time < common[NEXT_LOOK]:
        return
    common[NEXT_LOOK] = time + LOOK_EVERY
    own = team.board + team.seat * SEAT_WORDS
    publish(own + BUSY_UNTIL, time + BUSY_LEASE)
    busy, before = 1, 0
    for seat in range(SEATS):
        other = team.board + seat * SEAT_WORDS
        # A time far ahead was written before the machine last started.
        if seat != team.seat and 0 < atomic_load(other + BUSY_UNTIL) - time < 2 * BUSY_LEASE:
            busy += 1
            before += other[DECODES] > own[DECODES] or (other[DECODES] == own[DECODES] and seat < team.seat)
    active = max(1, min(team.threads, team.cores // busy + (before < team.cores % busy)))
    if active != common[ACTIVE]:
        publish(common + ACTIVE, active)


@kernel
def take_items(team: TeamRecord, thread: int) -> None:
    common, scratch = words_of(team, team.threads), team.scratch + thread * SCRATCH_FLOATS
    dealt, done = atomic_load(common + DEALT), 0
    for offset in range(dealt):
        run = words_of(team, (thread + offset) % dealt)
        while thread < atomic_load(common + ACTIVE) and atomic_load(run + LEFT) > 0:
            left = atomic_add(run + LEFT, -1)
            if left > 0:
                # The phase cannot end before this item is reported, so what is read from here on is its own.
                work(words_at(common[INSTRUCTION]), run[END] - left, scratch)
                done += 1
                if thread == 0:
                    share_cores(team)
    if done and atomic_add(common + UNDONE, -done) == done:
        wake(team.state)


@kernel
def lead(team: TeamRecord, instruction: int) -> None:
    common = words_of(team, team.threads)
    share_cores(team)
    items = plan(words_at(instruction), common[ACTIVE])
    dealt = min(items, common[ACTIVE])
    if items == 0:
        return
    common[INSTRUCTION] = instruction
    publish(common + UNDONE, items)
    publish(common + DEALT, dealt)
    for thread in range(dealt):
        run = words_of(team, thread)
        run[END] = items * (thread + 1) // dealt
        publish(run + LEFT, run[END] - items * thread // dealt)
    if dealt > 1:
        atomic_add(common + PHASE, 1)
        for thread in range(1, dealt):
            wake(words_of(team, thread))
    take_items(team, 0)
    while True:
        undone = atomic_load(common + UNDONE)
        if undone == 0:
            return
        await_change(team, 0, common + UNDONE, undone, SPIN)


@kernel
def assist(team: TeamRecord, thread: int) -> None:
    common = words_of(team, team.threads)
    while True:
        phase = atomic_load(common + PHASE)
        if atomic_load(common + STOPPED):
            return
        take_items(team, thread)
        spin = SPIN if thread < atomic_load(common + ACTIVE) else 0
        await_change(team, thread, common + PHASE, phase, spin)


def enter(command: int, team_address: int, argument: int, count: int) -> None:
    """RUN runs `count` instructions at `argument`; HELP makes the caller thread number `argument` until STOP."""
    team = read_team(words_at(team_address))
    common = words_of(team, team.threads)
    if command == RUN:
        common[NEXT_LOOK] = 0
        for index in range(count):
            foresee(team, words_at(argument) + INSTRUCTION_WORDS * (index + 1), count - index - 1)
            lead(team, argument + 8 * INSTRUCTION_WORDS * index)
        publish(team.board + team.seat * SEAT_WORDS + BUSY_UNTIL, now(team, team.state) + LINGER)
    elif command == HELP:
        assist(team, argument)
    elif command == START:
        for thread in range(team.threads):
            mutex_init(words_of(team, thread) + MUTEX, 0)
            condition_init(words_of(team, thread) + CONDITION, 0)
    else:
        publish(common + STOPPED, 1)
        atomic_add(common + PHASE, 1)
        for thread in range(1, team.threads):
            wake(words_of(team, thread))
