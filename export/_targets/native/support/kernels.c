/* The operations that a translated schedule is written in, for the CPU. */
#include <string.h>

static const kernel_environment environment;

static inline int find(workspace *context, int index, kernel_query *query, const char *name)
{
    const kernel_library *library = query(KERNEL_INTERFACE, &environment);
    if (!library || *library->version != KERNEL_INTERFACE || library->import_count) return 1;
    for (uint32_t i = 0; i < library->count; i++) {
        if (strcmp(library->names[i], name)) continue;
        uint32_t local_bytes = (uint32_t)library->attributes[i].local_pages * LOCAL_PAGE;
        if (local_bytes > context->local_bytes) context->local_bytes = local_bytes;
        context->kernels[index] = library->kernels[i];
        return 0;
    }
    return 1;
}

/* Run a kernel once for each workgroup of a grid. */
static inline int dispatch(const workspace *context, uint64_t index, uint32_t x, uint32_t y, uint32_t z,
                           int constant_count, const uint32_t *constants, int binding_count, void *const *bindings)
{
    kernel *run = context->kernels[index];
    const kernel_grid grid = {1, 1, 1, constant_count, x, y, z, 1, binding_count, constants, bindings, NULL};
    kernel_workgroup group = {.local = context->local, .local_bytes = context->local_bytes};
    if (x == 1 && y == 1 && z == 1) return run(&environment, &grid, &group);
    for (group.z = 0; group.z < z; group.z++)
        for (group.y = 0; group.y < y; group.y++)
            for (group.x = 0; group.x < x; group.x++)
                if (run(&environment, &grid, &group)) return 1;
    return 0;
}

static inline void copy(workspace *context, char *to, const char *from, size_t bytes) { memmove(to, from, bytes); }

static inline void fill(workspace *context, char *start, size_t length, uint64_t pattern, size_t width)
{
    if (width == 1 || !pattern) memset(start, (int)pattern, length);
    else
        for (size_t i = 0; i < length; i += width) memcpy(start + i, &pattern, width);
}

static inline uint64_t load(workspace *context, const char *start, size_t width)
{
    uint64_t bits = 0;
    memcpy(&bits, start, width);
    return bits;
}
