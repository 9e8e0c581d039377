/* What a caller holds in place of a handle, so that one that is closed, or in use by another thread, gives a status.

   A ticket is a number: the place of a seat in a table that is never freed, plus a count of that seat's uses. So a copy
   of a closed one matches nothing, even when its seat has a new handle. */

typedef struct HANDLE ticket;

/* A cache line each, so that threads do not slow each other. Those that are never used cost no memory. */
typedef struct {
    _Alignas(ALIGNMENT) _Atomic uintptr_t word; /* its latest ticket, plus VACANT, IDLE or IN_USE */
    handle *net;
    atomic_int refused; /* BUSY, if that was the last failure: it may not write the handle's detail */
    atomic_int sharers; /* calls of `share`, which many threads may make at once */
} seat;

enum { VACANT, IDLE, IN_USE, SEATS = 1 << 16 };

static seat seats[SEATS];

static inline seat *seat_of(const ticket *given) { return &seats[(uintptr_t)given / sizeof(seat) % SEATS]; }

/* The handle, whether or not it is in use. Null if it is not open. */
static handle *look_up(const ticket *given)
{
    uintptr_t state = atomic_load(&seat_of(given)->word) - (uintptr_t)given;
    return state == IDLE || state == IN_USE ? seat_of(given)->net : NULL;
}

static const char *last_failure(const ticket *given)
{
    const handle *net = look_up(given);
    return !net ? describe(HANDLE_MISSING) : atomic_load(&seat_of(given)->refused) ? describe(BUSY) : net->detail;
}

__attribute__((cold)) static int refuse(const ticket *given)
{
    return look_up(given) ? (seat_of(given)->refused = BUSY) : HANDLE_MISSING;
}

extern char __libc_single_threaded __attribute__((weak)); /* in glibc 2.32 and later */

/* A program with one thread is spared the locked instruction, which is a twentieth of a small call. */
static inline bool occupy(const ticket *given)
{
    _Atomic uintptr_t *word = &seat_of(given)->word;
    uintptr_t idle = (uintptr_t)given + IDLE, in_use = (uintptr_t)given + IN_USE;
    if (!&__libc_single_threaded || !__libc_single_threaded) return atomic_compare_exchange_strong(word, &idle, in_use);
    if (atomic_load_explicit(word, memory_order_relaxed) != idle) return false;
    atomic_store_explicit(word, in_use, memory_order_relaxed);
    return true;
}

static inline void leave(const ticket *given, uintptr_t state)
{
    atomic_store_explicit(&seat_of(given)->word, (uintptr_t)given + state, memory_order_release);
}

/* A new handle, with state of its own unless that is `shared`. */
static int open_handle(ticket **result, store *shared)
{
    if (!result) return HANDLE_MISSING;
    *result = NULL;
    handle *net;
    int status = acquire(&net, shared);
    if (status) return status;
    for (seat *s = seats; s < seats + SEATS; s++) {
        uintptr_t last = atomic_load(&s->word);
        /* The count starts from the table's address, so that another library's tickets are not ours. */
        uintptr_t next = (last ? last : ((uintptr_t)seats << 16) + (s - seats) * sizeof *s) + sizeof seats;
        if (last % sizeof *s != VACANT || !atomic_compare_exchange_strong(&s->word, &last, next + IN_USE)) continue;
        s->net = net, s->refused = 0;
        leave(*result = (ticket *)next, IDLE);
        return 0;
    }
    release(net);
    return MEMORY;
}

static int share_handle(const ticket *given, ticket **other)
{
    if (other) *other = NULL;
    seat_of(given)->sharers++;
    const handle *net = look_up(given);
    int status = net ? open_handle(other, net->state) : HANDLE_MISSING;
    seat_of(given)->sharers--;
    return status;
}

static int close_handle(ticket *given)
{
    if (!given) return 0;
    if (!occupy(given)) return refuse(given);
    handle *net = seat_of(given)->net;
    atomic_store(&seat_of(given)->word, (uintptr_t)given + VACANT);
    while (seat_of(given)->sharers) sched_yield();
    return release(net);
}

/* What a call does with the state, which other handles may share. */
typedef enum { READS, CHANGES } use;

/* Take the handle for one call, and also its state if the call changes that. */
SPECIALISED int begin(const ticket *given, use purpose, handle **result)
{
    if (!occupy(given)) return refuse(given);
    handle *net = *result = seat_of(given)->net;
    uint64_t seen = net->version = atomic_load_explicit(&net->state->version, memory_order_acquire);
    if (seen % 2 == 0 && (purpose == READS || atomic_compare_exchange_strong(&net->state->version, &seen, seen + 1))) {
        if (purpose == CHANGES) atomic_thread_fence(memory_order_release); /* for `has_changed` */
        return 0;
    }
    leave(given, IDLE);
    return refuse(given);
}

SPECIALISED int end(const ticket *given, use purpose, handle *net, int status)
{
    if (purpose == CHANGES) atomic_store_explicit(&net->state->version, net->version + 2, memory_order_release);
    else if (has_changed(net)) status = BUSY;
    if (status) seat_of(given)->refused = status == BUSY ? BUSY : 0;
    leave(given, IDLE);
    return status;
}
