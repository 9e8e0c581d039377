/* The types of the tables that describe a program, and of a handle. They mirror pinnion.runtime.format.manifest. */
#include <stdatomic.h>

/* For code that the tables, which are constants, reduce to a few instructions. */
#define SPECIALISED __attribute__((always_inline)) static inline

/* The first three are those of the public header. */
typedef enum { DECLARED, F32, F64, F16, I8, I16, I32, I64, U8, U16, U32, U64 } dtype;

static const unsigned char dtype_bytes[] = {0, 4, 8, 2, 1, 2, 4, 8, 1, 2, 4, 8};
static const char *const dtype_names[] = {"",    "F32", "F64", "F16", "I8",  "I16",
                                          "I32", "I64", "U8",  "U16", "U32", "U64"};

/* An array as compiled code holds it. If it has `rows`, `count`, `bytes` and `shape` are those of one row. */
typedef struct {
    const char *name;
    dtype type;
    bool rows;
    bool pairs; /* complex: the last axis has the two parts */
    int64_t count;
    size_t bytes;
    size_t offset;     /* in a handle's values, or in a bank of the state */
    size_t gpu_offset; /* in a bank of its values, on a GPU */
    int rank;
    const int64_t *shape;
    const int64_t *room; /* for a part of a tile, the tile's shape */
} array;

/* An argument or a result of a compiled function. */
typedef struct {
    enum { IN_STATE, IN_VALUES, IN_ROWS, IN_WORK } place;
    int index;    /* in the state, or in the entry point's values */
    int argument; /* for IN_ROWS, which of the caller's arrays has the rows */
} slot;

typedef struct {
    compiled *code;
    int64_t rows, tile;
    bool lenient;  /* its rows need only the alignment of their elements */
    bool in_place; /* it writes its results where it is told, and has `work` from its context */
    bool any_rows; /* it takes work = (rows, 0), and no padding */
    int input_count, output_count;
    const slot *inputs, *outputs;
} function;

typedef struct {
    enum { ONCE, MAP, SUM, SPLIT } kind;
    int64_t first, until, every;
    int function_count;
    const function *functions; /* smallest first */
} stage;

typedef struct {
    int dim, axis;
    int64_t step;
    const int64_t *offsets;
} extent;

typedef struct {
    int64_t period, lead, trail, fewest;
    bool wraps;
    const int64_t *least;
} grid_axis;

typedef struct {
    const int64_t *periods;
    double cost;
    const struct entry *entry;
} tile;

/* One of the arrays that the caller gives to an entry point. */
typedef struct {
    const array *value;
    bool output, optional;
    bool divisor; /* a count of rows, which must be positive */
    int extent_count;
    const extent *extents;
} parameter;

typedef struct entry {
    const char *name;
    bool rows, writes_state;
    const array *values;
    int parameter_count;
    const parameter *parameters;
    int stage_count;
    const stage *stages[1 + GPU_TARGETS]; /* the CPU's, and then each GPU target's */
    const function *packing;              /* for the CPU's stages, from the state alone */
    int64_t gpu_rows;                     /* how many rows a GPU's values hold */
    const array *report; /* for a training step: the losses, then the count of good steps */
    const char *const *report_names;
    int axis_count, tile_count; /* on a grid, which has no stages of its own */
    const grid_axis *axes;
    const tile *tiles;
    const int64_t *sizes; /* of the call in progress */
} entry;

/* An array of a check vector. A GPU's tiles are large, so BLOB has only its first `period` bytes, which repeat. */
typedef struct {
    size_t offset, period, bytes;
} sample;

/* What JAX gave for one result of a compiled function. */
typedef struct {
    const char *name;
    dtype type;
    sample data;
    double tolerance;
} answer;

typedef struct {
    const char *name;
    compiled *code;
    int workers; /* it is called as each, and the results are added */
    int input_count, storage_count, output_count;
    const sample *inputs;  /* for each worker in turn */
    const uint32_t *work;  /* a pair for each worker */
    const size_t *storage; /* for a function that is given a buffer for each result: offsets in a handle's values */
    const answer *answers;
} check;

/* Rows that lie along several axes with gaps between, as in Fortran's x(:, 2:n, 2:m). The first varies fastest. */
enum { POINT_AXES = 3 };
typedef struct {
    int64_t counts[POINT_AXES], strides[POINT_AXES];
} field;

/* One of the caller's arrays. Without `strides`, it is packed. */
typedef struct {
    const void *data;
    int type;
    const int64_t *strides;
    bool on_gpu;
    const field *points; /* which, if it has them, place its rows */
} view;

/* The state, which several handles may share. An array starts in BLOB. A change is written to whichever of the two
   banks does not hold it, and takes effect by moving its pointer, so a failure changes nothing. On a GPU, `current` is
   in its memory and never moves, and these banks only hold what is on its way there. */
typedef struct {
    atomic_int handles;
    _Atomic uint64_t version; /* odd while a call changes the state */
    char *banks[2];
    char *current[STATES + 1];
    gpu *gpu;
    int32_t step; /* a copy of a GPU's step count */
} store;

typedef struct {
    workspace context;
    int target; /* 0 for the CPU, and else 1 + its index in `gpu_targets` */
    store *state;
    uint64_t version; /* the state's, when the call in progress began */
    uint64_t packed;  /* one more than the version of the state whose packed weights are among the values */
    char *values; /* the inputs, outputs and sums of the call in progress */
    char *work;
    char *pending[STATES + 1]; /* the state, with the changes of the call in progress */
    void *memory;
    queue queue;
    float_mode host_mode; /* during a call on a GPU */
    char detail[1024];
} handle;

static inline bool on_gpu(const handle *net) { return GPU_TARGETS && net->context.queue; }
static inline int target_of(const handle *net) { return GPU_TARGETS ? net->target : 0; }
static inline size_t aligned(size_t bytes) { return bytes + (-bytes & (ALIGNMENT - 1)); }
