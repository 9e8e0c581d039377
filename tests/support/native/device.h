/* What a host does with its GPU, through CUDA's or HIP's driver and no toolkit. Any failure ends the program. */
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* "cuda" or "hip". It makes the first GPU the thread's current one. */
void device_start(const char *maker);
void device_select(int index);
int device_current(void);
int device_last_error(void);

void *device_new(size_t bytes), *device_managed(size_t bytes), *device_pinned(size_t bytes);
void device_free(void *memory);

/* These wait for the default stream, and the first also for its copy. Neither waits for a stream of the host's own. */
void device_put(void *to, const void *from, size_t bytes);
void device_get(void *to, const void *from, size_t bytes);
void device_wait(void);

void *device_stream(void), *device_blocking_stream(void);
void device_destroy_stream(void *stream);
void device_begin_capture(void *stream);
void *device_end_capture(void *stream);
void device_replay(void *graph, void *stream);

#ifdef __cplusplus
}
#endif
