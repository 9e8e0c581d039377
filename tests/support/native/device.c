#include "device.h"

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int any_function(uintptr_t, uintptr_t, uintptr_t);

static void *library;
static int is_hip;

static int attempt(const char *name, uintptr_t a, uintptr_t b, uintptr_t c)
{
    any_function *function;
    *(void **)&function = dlsym(library, name);
    return function ? function(a, b, c) : -1;
}

static void call(const char *name, uintptr_t a, uintptr_t b, uintptr_t c)
{
    int error = attempt(name, a, b, c);
    if (error) fprintf(stderr, "%s gave %d\n", name, error), exit(1);
}

#define CALL(cuda, hip, a, b, c) call(is_hip ? hip : cuda, (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c))
#define RETURN(type, cuda, hip, b, c) \
    type result;                      \
    CALL(cuda, hip, &result, b, c);   \
    return result

void device_start(const char *maker)
{
    is_hip = !strncmp(maker, "hip", 3);
    library = dlopen(is_hip ? "libamdhip64.so.7" : "libcuda.so.1", RTLD_LAZY);
    if (!library && is_hip) library = dlopen("libamdhip64.so.6", RTLD_LAZY);
    if (!library) fprintf(stderr, "%s\n", dlerror()), exit(1);
    CALL("cuInit", "hipInit", 0, 0, 0);
    device_select(0);
}

void device_select(int index)
{
    void *context = NULL;
    if (!is_hip) CALL("cuDevicePrimaryCtxRetain", "", &context, index, 0);
    CALL("cuCtxSetCurrent", "hipSetDevice", is_hip ? (uintptr_t)index : (uintptr_t)context, 0, 0);
}

int device_current(void) { RETURN(int, "cuCtxGetDevice", "hipGetDevice", 0, 0); }
int device_last_error(void) { return is_hip ? attempt("hipGetLastError", 0, 0, 0) : 0; }

void *device_new(size_t bytes) { RETURN(void *, "cuMemAlloc_v2", "hipMalloc", bytes, 0); }
void *device_managed(size_t bytes) { RETURN(void *, "cuMemAllocManaged", "hipMallocManaged", bytes, 1); }
void *device_pinned(size_t bytes) { RETURN(void *, "cuMemHostAlloc", "hipHostMalloc", bytes, 0); }
void device_free(void *memory) { CALL("cuMemFree_v2", "hipFree", memory, 0, 0); }

void device_put(void *to, const void *from, size_t bytes)
{
    CALL("cuMemcpyHtoD_v2", "hipMemcpyHtoD", to, from, bytes);
    CALL("cuStreamSynchronize", "hipStreamSynchronize", 0, 0, 0);
}

void device_get(void *to, const void *from, size_t bytes) { CALL("cuMemcpyDtoH_v2", "hipMemcpyDtoH", to, from, bytes); }
void device_wait(void) { CALL("cuCtxSynchronize", "hipDeviceSynchronize", 0, 0, 0); }

void *device_stream(void) { RETURN(void *, "cuStreamCreate", "hipStreamCreateWithFlags", 1, 0); }
void *device_blocking_stream(void) { RETURN(void *, "cuStreamCreate", "hipStreamCreateWithFlags", 0, 0); }
void device_destroy_stream(void *stream) { CALL("cuStreamDestroy_v2", "hipStreamDestroy", stream, 0, 0); }
void device_begin_capture(void *stream) { CALL("cuStreamBeginCapture_v2", "hipStreamBeginCapture", stream, 0, 0); }
void device_replay(void *graph, void *stream) { CALL("cuGraphLaunch", "hipGraphLaunch", graph, stream, 0); }

void *device_end_capture(void *stream)
{
    void *graph;
    CALL("cuStreamEndCapture", "hipStreamEndCapture", stream, &graph, 0);
    RETURN(void *, "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags", graph, 0);
}
