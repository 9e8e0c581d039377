/* What a translated schedule needs: the interface of IREE's kernels (version 6), and a few helpers. */
#include <stddef.h>
#include <stdint.h>

#define HIDDEN __attribute__((visibility("hidden")))

enum { KERNEL_INTERFACE = 6, LOCAL_PAGE = 4096, ALIGNMENT = 64 };

typedef struct {
    uint32_t size_x, size_y;
    uint16_t size_z, constant_count;
    uint32_t count_x, count_y;
    uint16_t count_z;
    uint8_t concurrency, binding_count;
    const uint32_t *constants;
    void *const *bindings;
    const size_t *lengths; /* CPU kernels never read these */
} kernel_grid;

typedef struct {
    uint32_t x, y;
    uint16_t z, reserved;
    uint32_t processor;
    void *local;
    uint32_t local_bytes;
} kernel_workgroup;

typedef struct {
    const void *constants_and_imports[4];
    uint64_t processor[8];
} kernel_environment;

typedef int kernel(const kernel_environment *, const kernel_grid *, const kernel_workgroup *);

typedef struct {
    uint64_t flags;
    uint16_t local_pages;
    uint8_t unused[54];
} kernel_attributes;

typedef struct {
    const uint32_t *version;
    uint32_t import_count;
    const void *imports;
    uint32_t count;
    kernel *const *kernels;
    const kernel_attributes *attributes;
    const void *parameters, *occupancy;
    const char *const *names;
} kernel_library;

typedef const kernel_library *kernel_query(uint32_t version, const kernel_environment *);

/* One handle's own memory, as the schedule sees it. */
typedef struct {
    char *scratch;   /* for one call; results lie here until the next */
    char *permanent; /* filled once, by the initializers */
    char *constants;
    uint32_t work[2];
    struct queue *queue; /* if the handle is on a GPU. The next three are for the CPU */
    char *local;         /* for one workgroup */
    uint32_t local_bytes;
    kernel *kernels[KERNELS + 1];
    union {
        char *buffer;
        uint64_t number;
    } variables[VARIABLES + 1];
} workspace;

/* A compiled function. Arguments are aligned, and are only read. It says where it has left each result, unless it is
   made of pinnion's GPU kernels: those write where `results` point. */
typedef int compiled(workspace *context, void *const *arguments, void **results);

HIDDEN extern const char BLOB[];
HIDDEN int INTERNAL(find_kernels)(workspace *context);
HIDDEN int INTERNAL(initialize)(workspace *context);

/* The first copy of an allocation that none of `held` points into. There is one more copy than there are pointers. */
static inline char *unused_copy(char *copy, size_t size, int count, char *const *held)
{
    for (int i = 0; i < count; i++) {
        if ((uintptr_t)held[i] - (uintptr_t)copy < size) {
            copy += size;
            i = -1;
        }
    }
    return copy;
}

static inline int64_t with_sign(uint64_t value, int bits) { return (int64_t)(value << (64 - bits)) >> (64 - bits); }
