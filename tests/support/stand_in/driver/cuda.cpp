// CUDA's driver API, as two GPUs of compute capability 9.0 give it. A context is its device's primary one.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "device.h"

#define API(name, parameters, ...) \
    extern "C" Error name parameters { return guarded([&] { __VA_ARGS__; }); }
// The same under both of its names.
#define API_V2(name, ...) API(name, __VA_ARGS__) API(name##_v2, __VA_ARGS__)

namespace cuda {

constexpr unsigned DEFAULT_SHARED = 48 << 10;
static bool initialised;
static thread_local Device *contexts[64];  // a stack, whose lowest place is empty
static thread_local unsigned depth;

static Device &numbered(int ordinal) {
    if (!initialised) throw NOT_INITIALIZED;
    if (ordinal < 0 || ordinal >= DEVICES) throw INVALID_DEVICE;
    return cuda_devices[ordinal];
}

static Device &current() {
    if (!depth) throw INVALID_CONTEXT;
    return usable(*contexts[depth]);
}

static Stream &on(Stream *handle) {
    Stream &stream = stream_of(Address(handle) <= 2 ? current() : handle->device, handle);
    usable(stream.device);
    return stream;
}

static void push(Device *context) {
    if (!context || depth + 1 == std::size(contexts)) throw INVALID_CONTEXT;
    contexts[++depth] = context;
}

static const char *error_name(int error) {
#define X(number, name, hip) if (error == number) return number ? "CUDA_ERROR_" #name : "CUDA_SUCCESS";
    ERRORS(X)
#undef X
    throw INVALID_VALUE;
}

static int attribute(int which) {
    switch (which) {
        case 1: case 2: case 3: return 1024;  // threads in a block, and along x and y
        case 4: return 64;                    // along z
        case 5: return INT32_MAX;             // blocks along x
        case 6: case 7: return 65535;         // along y and z
        case 8: return DEFAULT_SHARED;
        case 10: return 32;                   // the warp
        case 12: case 82: return 65536;       // registers of a block, and of a multiprocessor
        case 16: return 132;                  // multiprocessors
        case 39: return 2048;                 // threads on each
        case 75: return 9;                    // the compute capability
        case 81: return 228 << 10;            // of a multiprocessor
        case 97: return cuda_devices->most_shared;
        case 19: case 41: case 83: case 89: case 113: case 115: return 1;  // mapped, unified, managed and pooled memory
        default: return 0;
    }
}

static void pointer_attribute(void *out, int which, Address address) {
    const Allocation *found = allocation_at(address);
    if (!found) throw INVALID_VALUE;
    switch (which) {
        case 1: *(Device **)out = found->device; break;
        case 2: *(int *)out = found->kind == Memory::device || found->kind == Memory::managed ? 2 : 1; break;
        case 8: *(int *)out = found->kind == Memory::managed; break;
        case 9: *(int *)out = found->device->ordinal; break;
        default: throw NOT_SUPPORTED;
    }
}

// Memory that the driver does not know is no error here.
static void pointer_attributes(unsigned count, const int *which, void **out, Address address) {
    for (unsigned i = 0; i < count; i++)
        if (allocation_at(address)) pointer_attribute(out[i], which[i], address);
        else *(int *)out[i] = which[i] == 9 ? -2 : 0;
}

static Module *load_ptx(const char *ptx) {
    const char *target = strstr(ptx, ".target sm_");
    if (!target) throw INVALID_IMAGE;
    if (atoi(target + strlen(".target sm_")) > 90) throw INVALID_PTX;
    return load(current(), ptx, ".ptx");
}

static Function *find(Module &module, std::string name) {
    if (module.image.find(".entry " + name + "(") == std::string::npos) throw NOT_FOUND;
    return new Function{module, name, DEFAULT_SHARED};
}

// Devices
API(cuInit, (unsigned), if (!visible_devices()) throw NO_DEVICE; initialised = true)
API(cuDriverGetVersion, (int *out), *out = 12040)
API(cuGetErrorName, (int error, const char **out), *out = error_name(error))
API(cuGetErrorString, (int error, const char **out), *out = error == OUT_OF_MEMORY ? "out of memory" : error_name(error))
API(cuDeviceGetCount, (int *out), numbered(0); *out = visible_devices())
API(cuDeviceGet, (int *out, int ordinal), *out = numbered(ordinal < visible_devices() ? ordinal : -1).ordinal)
API(cuDeviceGetName, (char *out, int size, int device), snprintf(out, size, "stand-in %d", numbered(device).ordinal))
API_V2(cuDeviceGetUuid, (char *out, int device), memset(out, numbered(device).ordinal + 1, 16))
API(cuDeviceGetAttribute, (int *out, int which, int device), numbered(device); *out = attribute(which))
API_V2(cuDeviceTotalMem, (size_t *out, int device), numbered(device); *out = capacity())

// Contexts
API(cuDevicePrimaryCtxRetain, (Device **out, int device), *out = &numbered(device); held++)
API_V2(cuDevicePrimaryCtxRelease, (int device), numbered(device); held--)
API(cuCtxGetCurrent, (Device **out), *out = contexts[depth])
API(cuCtxSetCurrent, (Device *context), depth -= depth > 0; if (context) push(context))
API_V2(cuCtxPushCurrent, (Device *context), push(context))
API_V2(cuCtxPopCurrent, (Device **out), if (!depth) throw INVALID_CONTEXT; if (out) *out = contexts[depth]; depth--)
API(cuCtxGetDevice, (int *out), *out = current().ordinal)
API(cuCtxSynchronize, (), wait(current()))

// Streams and events
API(cuStreamCreate, (Stream **out, unsigned flags), *out = new_stream(current(), flags))
API_V2(cuStreamDestroy, (Stream *stream), on(stream).destroyed = true)
API(cuStreamSynchronize, (Stream *stream), wait(end_of(on(stream))))
API(cuStreamQuery, (Stream *stream), if (!on(stream).work.empty()) { wait(end_of(on(stream))); throw NOT_READY; })
API(cuStreamWaitEvent, (Stream *stream, Mark *event, unsigned), queue(on(stream), [mark = *event] { reach(mark); }))
API(cuLaunchHostFunc, (Stream *stream, void (*call)(void *), void *data), queue(on(stream), [=] { call(data); }))
API(cuEventCreate, (Mark **out, unsigned), current(); *out = new Mark; held++)
API_V2(cuEventDestroy, (Mark *event), delete event; held--)
API(cuEventRecord, (Mark *event, Stream *stream), *event = end_of(on(stream)))
API(cuEventSynchronize, (Mark *event), wait(*event))
API(cuEventQuery, (Mark *event), poll(*event))

// Graphs
API(cuStreamIsCapturing, (Stream *stream, int *out), *out = is_capturing(on(stream)))
API_V2(cuStreamBeginCapture, (Stream *stream, int), on(stream).capture = new Graph)
API(cuStreamEndCapture, (Stream *stream, Graph **out), *out = std::exchange(on(stream).capture, nullptr))
API(cuGraphInstantiateWithFlags, (Graph **out, Graph *graph, uint64_t), *out = graph)
API(cuGraphLaunch, (Graph *graph, Stream *stream), replay(*graph, on(stream)))

// Memory
API_V2(cuMemGetInfo, (size_t *free, size_t *all), *all = capacity(); *free = *all - std::min(*all, current().used))
API_V2(cuMemAlloc, (Address *out, size_t size), *out = allocate(current(), size, Memory::device))
API(cuMemAllocManaged, (Address *out, size_t size, unsigned), *out = allocate(current(), size, Memory::managed))
API(cuMemHostAlloc, (Address *out, size_t size, unsigned), *out = allocate(current(), size, Memory::pinned))
API_V2(cuMemAllocHost, (Address *out, size_t size), *out = allocate(current(), size, Memory::pinned))
API_V2(cuMemFree, (Address start), current(); release_after_wait(start))
API(cuMemFreeHost, (Address start), current(); release_after_wait(start))
API_V2(cuMemHostRegister, (Address start, size_t size, unsigned), pin(current(), start, size))
API(cuMemHostUnregister, (Address start), release_after_wait(start))
API_V2(cuMemHostGetDevicePointer, (Address *out, Address host, unsigned), *out = host)
API(cuMemPrefetchAsync, (Address, size_t, int, Stream *stream), on(stream))
API(cuPointerGetAttribute, (void *out, int which, Address address), pointer_attribute(out, which, address))
API(cuPointerGetAttributes, (unsigned count, const int *which, void **out, Address address),
    pointer_attributes(count, which, out, address))
API(cuMemPoolCreate, (Device **out, void *), *out = &current())
API(cuMemPoolDestroy, ())
API(cuMemPoolSetAttribute, ())
API(cuMemPoolTrimTo, ())
API(cuMemPoolGetAttribute, (void *, int, uint64_t *out), *out = 0)
API(cuMemAllocFromPoolAsync, (Address *out, size_t size, void *, Stream *stream),
    *out = allocate(on(stream).device, size, Memory::device))
API(cuMemAllocAsync, (Address *out, size_t size, Stream *stream), *out = allocate(on(stream).device, size, Memory::device))
API(cuMemFreeAsync, (Address start, Stream *stream), release_in_turn(on(stream), start))

#define COPY(name)                                                                               \
    API_V2(name, (Address to, Address from, size_t size), copy(on(nullptr), to, from, size, true)) \
    API_V2(name##Async, (Address to, Address from, size_t size, Stream *stream), copy(on(stream), to, from, size, false))
COPY(cuMemcpy) COPY(cuMemcpyHtoD) COPY(cuMemcpyDtoH) COPY(cuMemcpyDtoD)

#define FILL(bits)                                                                                               \
    API_V2(cuMemsetD##bits, (Address to, unsigned value, size_t count), fill(on(nullptr), to, value, bits / 8, count)) \
    API(cuMemsetD##bits##Async, (Address to, unsigned value, size_t count, Stream *stream),                      \
        fill(on(stream), to, value, bits / 8, count))
FILL(8) FILL(16) FILL(32)

// Kernels
API(cuModuleLoadData, (Module **out, const char *ptx), *out = load_ptx(ptx))
API(cuModuleLoadDataEx, (Module **out, const char *ptx), *out = load_ptx(ptx))
API(cuModuleUnload, (Module *module), unload(*module))
API(cuModuleGetFunction, (Function **out, Module *module, const char *name), *out = find(*module, name))
API(cuFuncSetAttribute, (Function *function, int which, unsigned value),
    if (which != 8) return;  // the most dynamic shared memory
    if (value > cuda_devices->most_shared) throw INVALID_VALUE;
    function->most_dynamic_shared = value)
API(cuLaunchKernel,
    (Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,
     Stream *stream, void **parameters),
    if (&current() != &on(stream).device) refuse(INVALID_HANDLE, "a launch's stream is not of the current context");
    launch(on(stream), {function, {gx, gy, gz}, {bx, by, bz}, shared}, parameters))

// IREE asks for every function that it knows, and uses few of them.
static Error unsupported() {
    return guarded([] { refuse(NOT_SUPPORTED, "a function of the driver that is not written was called"); });
}

static void *address_of(const char *name) {
    Dl_info self;
    dladdr((void *)unsupported, &self);
    return dlsym(dlopen(self.dli_fname, RTLD_NOW), name) ?: (void *)unsupported;
}

API_V2(cuGetProcAddress, (const char *name, void **out), *out = address_of(name))

}  // namespace cuda
