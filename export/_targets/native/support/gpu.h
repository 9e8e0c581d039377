/* The types of a library's GPU targets, of a GPU that one is loaded on, and of a handle's queue of work for it. */
#include <stdbool.h>

typedef enum { CUDA, HIP } maker;

typedef struct {
    int image; /* which of the target's has it */
    const char *name;
    unsigned threads[3], shared; /* in a block */
} gpu_kernel;

/* Every target's kernels start with these. */
enum { MOVE, ADD_F32, ADD_F64, ADD_I32 };

typedef struct {
    maker maker;
    const char *architecture;
    int image_count, kernel_count;
    const size_t *images; /* offsets in BLOB, of PTX or of code objects */
    const gpu_kernel *kernels;
    size_t constants, constant_bytes; /* in BLOB */
    size_t scratch_bytes, permanent_bytes;
    int (*initialize)(workspace *context);
} gpu_target;

/* Our name for each function of the drivers, CUDA's, HIP's, and its parameters. An address on a GPU is a pointer. */
#define DRIVER_FUNCTIONS(F)                                                                                     \
    F(initialise, "cuInit", "hipInit", (unsigned))                                                              \
    F(count, "cuDeviceGetCount", "hipGetDeviceCount", (int *))                                                  \
    F(device, "cuDeviceGet", "", (int *, int))                                                                  \
    F(attribute, "cuDeviceGetAttribute", "hipDeviceGetAttribute", (int *, int, int))                            \
    F(properties, "", "hipGetDeviceProperties", (char *, int))                                                  \
    F(current_device, "cuCtxGetDevice", "hipGetDevice", (int *))                                                \
    F(set_device, "", "hipSetDevice", (int))                                                                    \
    F(current_context, "cuCtxGetCurrent", "", (void **))                                                        \
    F(retain_context, "cuDevicePrimaryCtxRetain", "", (void **, int))                                           \
    F(release_context, "cuDevicePrimaryCtxRelease_v2", "", (int))                                               \
    F(push_context, "cuCtxPushCurrent_v2", "", (void *))                                                        \
    F(pop_context, "cuCtxPopCurrent_v2", "", (void **))                                                         \
    F(cuda_error_name, "cuGetErrorName", "", (int, const char **))                                              \
    F(last_error, "", "hipPeekAtLastError", (void))                                                             \
    F(clear_error, "", "hipGetLastError", (void))                                                               \
    F(cuda_pointer, "cuPointerGetAttributes", "", (unsigned, const int *, void *const *, const void *))         \
    F(hip_pointer, "", "hipPointerGetAttributes", (void *, const void *))                                       \
    F(allocate, "cuMemAlloc_v2", "hipMalloc", (char **, size_t))                                                \
    F(free, "cuMemFree_v2", "hipFree", (char *))                                                                \
    F(allocate_pinned, "cuMemHostAlloc", "hipHostMalloc", (char **, size_t, unsigned))                          \
    F(free_pinned, "cuMemFreeHost", "hipHostFree", (char *))                                                    \
    F(upload, "cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", (void *, const void *, size_t, void *))             \
    F(download, "cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", (void *, const void *, size_t, void *))           \
    F(copy, "cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync", (void *, const void *, size_t, void *))               \
    F(wait, "cuStreamSynchronize", "hipStreamSynchronize", (void *))                                            \
    F(wait_for_all, "cuCtxSynchronize", "hipDeviceSynchronize", (void))                                         \
    F(is_capturing, "cuStreamIsCapturing", "hipStreamIsCapturing", (void *, int *))                             \
    F(create_event, "cuEventCreate", "hipEventCreateWithFlags", (void **, unsigned))                            \
    F(destroy_event, "cuEventDestroy_v2", "hipEventDestroy", (void *))                                          \
    F(record_event, "cuEventRecord", "hipEventRecord", (void *, void *))                                        \
    F(follow_event, "cuStreamWaitEvent", "hipStreamWaitEvent", (void *, void *, unsigned))                      \
    F(load, "cuModuleLoadData", "hipModuleLoadData", (void **, const void *))                                   \
    F(unload, "cuModuleUnload", "hipModuleUnload", (void *))                                                    \
    F(kernel, "cuModuleGetFunction", "hipModuleGetFunction", (void **, void *, const char *))                   \
    F(set_kernel_attribute, "cuFuncSetAttribute", "", (void *, int, int))                                       \
    F(launch, "cuLaunchKernel", "hipModuleLaunchKernel",                                                        \
      (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **))

typedef struct {
#define DECLARE(name, cuda, hip, parameters) int(*name) parameters;
    DRIVER_FUNCTIONS(DECLARE)
    const char *(*hip_error_name)(int);
} driver;

/* A GPU keeps three copies of the state and of a call's values, so that a kernel never writes what it reads. */
enum { GPU_BANKS = 3 };

/* Handles that share their state share this. */
typedef struct {
    driver driver;
    maker maker;
    int index, device, multiprocessors;
    void *context; /* CUDA's */
    bool retained; /* the context is the primary one, which the host did not have current */
    const gpu_target *target;
    void *images[MOST_GPU_IMAGES], *kernels[MOST_GPU_KERNELS];
    char *memory; /* the banks of the state, and the constants */
} gpu;

/* After a failure, all that is asked of a queue does nothing, until the call ends and reports it. */
typedef struct queue {
    gpu *gpu;
    void *stream;
    void *event;     /* after the last work that was queued, for another stream to follow */
    bool unfinished; /* work may have been queued since the last wait */
    char *memory;
    char *pinned; /* the host's side of each copy. What is used is not written again until a wait */
    size_t pinned_used;

    /* For the call in progress. */
    bool started, capturing;
    int status, error; /* ours, and the driver's */
    const char *failed;
    int host_device, host_error;
    bool entered;
} queue;
