/* What a caller holds in place of a handle, so that one that is closed, or in use by another thread, gives a status.

   A ticket is a number: the address of a seat that is never freed, above a count of that seat's uses. So a copy of a
   closed one matches nothing, even when its seat has a new handle, and an open one works in any copy of this library
   that the process holds, such as a plugin's. */

typedef struct HANDLE ticket;

/* A cache line each, so that threads do not slow each other. Those that are never used cost no memory. */
typedef struct {
    _Alignas(64) _Atomic uintptr_t word; /* `word_for` its latest ticket */
    handle *net;
    atomic_int refused; /* BUSY, if that was the last failure: it may not write the handle's detail */
    atomic_int sharers; /* calls of `share`, which many threads may make at once */
} seat;

enum { VACANT, IDLE, IN_USE, CLOSING, ONE_USE };

/* A seat's address has 48 bits and ends in six zeros, which leaves 22 for the count. */
enum { SEATS = 1 << 16, SHIFT = 64 - 48, COUNTS = sizeof(seat) << SHIFT };
_Static_assert(sizeof(uintptr_t) == 8, "A ticket needs 64 bits.");

static seat seats[SEATS];

static inline seat *seat_of(const ticket *given) { return (seat *)((uintptr_t)given / COUNTS * sizeof(seat)); }

/* It holds a hash of the model, which the compiler works out, so that another model's tickets match nothing. */
SPECIALISED uintptr_t word_for(const ticket *given, uintptr_t state)
{
    uint32_t hash = (uint32_t)CHECKPOINT_LENGTH + 31 * (uint32_t)VALUE_BYTES;
#pragma GCC unroll 256
    for (size_t i = 0; i < sizeof MODEL_NAME; i++) hash = (hash ^ (unsigned char)MODEL_NAME[i]) * 16777619;
    return (uintptr_t)given + (hash >> 4) * ONE_USE + state;
}

/* The handle, whether or not it is in use. Null if it is not open. */
static handle *look_up(const ticket *given)
{
    uintptr_t state = given ? atomic_load(&seat_of(given)->word) - word_for(given, 0) : VACANT;
    return state == IDLE || state == IN_USE ? seat_of(given)->net : NULL;
}

static const char *last_failure(const ticket *given)
{
    const handle *net = look_up(given);
    if (GPU_TARGETS && !given && parting_detail) return parting_detail;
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
    if (!given) return false;
    _Atomic uintptr_t *word = &seat_of(given)->word;
    uintptr_t idle = word_for(given, IDLE), in_use = word_for(given, IN_USE);
    if (!&__libc_single_threaded || !__libc_single_threaded) return atomic_compare_exchange_strong(word, &idle, in_use);
    if (atomic_load_explicit(word, memory_order_relaxed) != idle) return false;
    atomic_store_explicit(word, in_use, memory_order_relaxed);
    return true;
}

static inline void leave(const ticket *given, uintptr_t state)
{
    atomic_store_explicit(&seat_of(given)->word, word_for(given, state), memory_order_release);
}

/* A new handle, with state of its own on `device`, unless that is `shared`. */
static int open_handle(ticket **result, store *shared, const char *device)
{
    if (!result) return HANDLE_MISSING;
    *result = NULL;
    handle *net;
    int status = acquire(&net, shared, device);
    if (status) return status;
    for (seat *s = seats; s < seats + SEATS; s++) {
        uintptr_t last = atomic_load(&s->word);
        ticket *next = (ticket *)(last ? last - word_for(NULL, 0) + ONE_USE : (uintptr_t)s << SHIFT);
        if (last % ONE_USE != VACANT || seat_of(next) != s) continue; /* taken, or its count has run out */
        if (!atomic_compare_exchange_strong(&s->word, &last, word_for(next, IN_USE))) continue;
        s->net = net, s->refused = 0;
        leave(*result = next, IDLE);
        return 0;
    }
    return release(net, MEMORY);
}

static int share_handle(const ticket *given, ticket **other)
{
    if (other) *other = NULL;
    if (!given) return HANDLE_MISSING;
    seat_of(given)->sharers++;
    const handle *net = look_up(given);
    int status = net ? open_handle(other, net->state, NULL) : HANDLE_MISSING;
    seat_of(given)->sharers--;
    return status;
}

static int close_handle(ticket *given)
{
    if (!given) return 0;
    if (!occupy(given)) return refuse(given);
    handle *net = seat_of(given)->net;
    atomic_store(&seat_of(given)->word, word_for(given, CLOSING));
    while (seat_of(given)->sharers) sched_yield();
    leave(given, VACANT);
    return release(net, 0);
}

/* Whether another handle has begun to change the state since this one's call began to read it. */
static inline bool has_changed(const handle *net)
{
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&net->state->version, memory_order_relaxed) != net->version;
}

/* The driver may do arithmetic of its own, so it too runs with the host's traps held off. */
static void begin_on_gpu(handle *net)
{
    net->host_mode = enter_kernels();
    enter_gpu(&net->queue);
}

static int end_on_gpu(handle *net, int status)
{
    status = leave_queue(net, status);
    leave_kernels(net->host_mode);
    return status;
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
        if (on_gpu(net)) begin_on_gpu(net);
        return 0;
    }
    leave(given, IDLE);
    return refuse(given);
}

SPECIALISED int end(const ticket *given, use purpose, handle *net, int status)
{
    if (on_gpu(net)) status = end_on_gpu(net, status);
    if (purpose == CHANGES) atomic_store_explicit(&net->state->version, net->version + 2, memory_order_release);
    else if (has_changed(net)) status = BUSY;
    if (status) seat_of(given)->refused = status == BUSY ? BUSY : 0;
    leave(given, IDLE);
    return status;
}
