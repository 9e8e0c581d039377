// HIP's runtime API, as ROCm 7 gives it for two gfx90a. Each thread has a current device, and a last error.
#include <elf.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "device.h"

#define HIP(name, parameters, ...) \
    extern "C" Error name parameters { return hip::kept(guarded([&] { __VA_ARGS__; })); }

namespace hip {

constexpr unsigned GFX90A = 0x3f;
static thread_local int ordinal;
static thread_local std::vector<int> pushed;
static thread_local Error last_error;

// A later call that succeeds does not clear the error; only hipGetLastError does.
static Error kept(Error error) {
    if (error && error != NOT_READY) last_error = error;
    return error;
}

static Device &numbered(int ordinal) {
    if (ordinal < 0 || ordinal >= DEVICES) throw INVALID_DEVICE;
    return hip_devices[ordinal];
}

static Device &current() { return usable(hip_devices[ordinal]); }

static Stream &on(Stream *handle) {
    Stream &stream = stream_of(hip_devices[ordinal], handle);
    usable(stream.device);
    return stream;
}

static int count() { return visible_devices() ?: throw NO_DEVICE; }

static int attribute(int which) {
    switch (which) {
        case 26: case 27: case 28: case 56: return 1024;  // threads in a block
        case 29: case 30: case 31: return INT32_MAX;      // blocks
        case 63: return 110;                              // compute units
        case 74: return hip_devices->most_shared;
        case 87: return 64;                               // the wavefront
        case 9: case 88: return 1;                        // managed and pooled memory
        default: return 0;
    }
}

// hipDeviceProp_tR0000, with only the names.
static void properties(char *out, int device) {
    memset(out, 0, 792);
    sprintf(out, "stand-in %d", numbered(device).ordinal);
    strcpy(out + 396, "gfx90a:sramecc+:xnack-");
}

struct PointerAttributes {
    int type, device;
    Address on_device, on_host;
    int managed;
    unsigned flags;
};

static PointerAttributes describe(Address address) {
    const Allocation *found = allocation_at(address);
    if (!found) return {0, -2};
    int type = found->kind == Memory::device ? 2 : found->kind == Memory::managed ? 3 : 1;
    return {type, found->device->ordinal, address, type == 2 ? 0 : address, type == 3};
}

static Module *load_code_object(const Elf64_Ehdr *elf) {
    if (memcmp(elf, ELFMAG, SELFMAG) || elf->e_machine != EM_AMDGPU) throw INVALID_IMAGE;
    if ((elf->e_flags & 0xff) != GFX90A) throw NO_BINARY_FOR_GPU;
    return load(current(), std::string((const char *)elf, elf->e_shoff + elf->e_shnum * elf->e_shentsize), ".hsaco");
}

static Function *find(Module &module, std::string name) {
    if (module.image.find(name + ".kd") == std::string::npos) throw NOT_FOUND;
    return new Function{module, name, module.device.most_shared};
}

extern "C" const char *hipGetErrorName(int error) {
#define X(number, cuda, name) if (error == number) return number ? "hipError" #name : "hipSuccess";
    ERRORS(X)
#undef X
    return "hipErrorUnknown";
}
extern "C" const char *hipGetErrorString(int error) { return hipGetErrorName(error); }
extern "C" Error hipGetLastError() { return std::exchange(last_error, SUCCESS); }
extern "C" Error hipPeekAtLastError() { return last_error; }

// Devices and contexts
HIP(hipInit, (unsigned), count())
HIP(hipRuntimeGetVersion, (int *out), *out = 70000000)
HIP(hipGetDeviceCount, (int *out), *out = 0; *out = count())
HIP(hipDeviceGet, (int *out, int device), *out = numbered(device < count() ? device : -1).ordinal)
HIP(hipDeviceGetName, (char *out, int size, int device), snprintf(out, size, "stand-in %d", numbered(device).ordinal))
HIP(hipDeviceGetUuid, (char *out, int device), memset(out, '1' + numbered(device).ordinal, 16))
HIP(hipDeviceGetAttribute, (int *out, int which, int device), numbered(device); *out = attribute(which))
HIP(hipGetDeviceProperties, (char *out, int device), properties(out, device))
HIP(hipDeviceCanAccessPeer, (int *out), *out = 0)
HIP(hipGetDevice, (int *out), *out = ordinal)
HIP(hipSetDevice, (int device), ordinal = numbered(device).ordinal)
HIP(hipDeviceSynchronize, (), wait(current()))
HIP(hipDevicePrimaryCtxRetain, (Device **out, int device), *out = &numbered(device))
HIP(hipDevicePrimaryCtxRelease, (int device), numbered(device))
HIP(hipCtxGetCurrent, (Device **out), *out = &hip_devices[ordinal])
HIP(hipCtxSetCurrent, (Device *context), if (context) ordinal = context->ordinal)
HIP(hipCtxPushCurrent, (Device *context), pushed.push_back(std::exchange(ordinal, context->ordinal)))
HIP(hipCtxPopCurrent, (Device **out),
    if (pushed.empty()) throw INVALID_CONTEXT;
    if (out) *out = &hip_devices[ordinal];
    ordinal = pushed.back(), pushed.pop_back())

// Streams and events
HIP(hipStreamCreate, (Stream **out), *out = new_stream(current(), 0))
HIP(hipStreamCreateWithFlags, (Stream **out, unsigned flags), *out = new_stream(current(), flags))
HIP(hipStreamDestroy, (Stream *stream), on(stream).destroyed = true)
HIP(hipStreamSynchronize, (Stream *stream), wait(end_of(on(stream))))
HIP(hipStreamWaitEvent, (Stream *stream, Mark *event, unsigned), queue(on(stream), [mark = *event] { reach(mark); }))
HIP(hipLaunchHostFunc, (Stream *stream, void (*call)(void *), void *data), queue(on(stream), [=] { call(data); }))
HIP(hipEventCreate, (Mark **out), *out = new Mark; held++)
HIP(hipEventCreateWithFlags, (Mark **out, unsigned), *out = new Mark; held++)
HIP(hipEventDestroy, (Mark *event), delete event; held--)
HIP(hipEventRecord, (Mark *event, Stream *stream), *event = end_of(on(stream)))
HIP(hipEventSynchronize, (Mark *event), wait(*event))
HIP(hipEventQuery, (Mark *event), poll(*event))

// Graphs
HIP(hipStreamIsCapturing, (Stream *stream, int *out), *out = is_capturing(on(stream)))
HIP(hipStreamBeginCapture, (Stream *stream, int), on(stream).capture = new Graph)
HIP(hipStreamEndCapture, (Stream *stream, Graph **out), *out = std::exchange(on(stream).capture, nullptr))
HIP(hipGraphInstantiateWithFlags, (Graph **out, Graph *graph, uint64_t), *out = graph)
HIP(hipGraphLaunch, (Graph *graph, Stream *stream), replay(*graph, on(stream)))

// Memory
HIP(hipPointerGetAttributes, (PointerAttributes *out, Address address), *out = describe(address))
HIP(hipMemGetInfo, (size_t *free, size_t *all), *all = capacity(); *free = *all - std::min(*all, current().used))
HIP(hipMalloc, (Address *out, size_t size), *out = size ? allocate(current(), size, Memory::device) : 0)
HIP(hipMallocManaged, (Address *out, size_t size, unsigned), *out = allocate(current(), size, Memory::managed))
HIP(hipHostMalloc, (Address *out, size_t size, unsigned), *out = allocate(current(), size, Memory::pinned))
HIP(hipFree, (Address start), release_after_wait(start))
HIP(hipHostFree, (Address start), release_after_wait(start))
HIP(hipHostRegister, (Address start, size_t size, unsigned), pin(current(), start, size))
HIP(hipHostUnregister, (Address start), release_after_wait(start))
HIP(hipHostGetDevicePointer, (Address *out, Address host, unsigned), *out = host)
HIP(hipMemPrefetchAsync, (Address, size_t, int, Stream *stream), on(stream))
HIP(hipMemPoolCreate, (Device **out, void *), *out = &current())
HIP(hipMemPoolDestroy, ())
HIP(hipMemPoolSetAttribute, ())
HIP(hipMemPoolTrimTo, ())
HIP(hipMemPoolGetAttribute, (void *, int, uint64_t *out), *out = 0)
HIP(hipMallocAsync, (Address *out, size_t size, Stream *stream), *out = allocate(on(stream).device, size, Memory::device))
HIP(hipMallocFromPoolAsync, (Address *out, size_t size, void *, Stream *stream),
    *out = allocate(on(stream).device, size, Memory::device))
HIP(hipFreeAsync, (Address start, Stream *stream), release_in_turn(on(stream), start))
HIP(hipMemcpy, (Address to, Address from, size_t size, int), copy(on(nullptr), to, from, size, true))
HIP(hipMemcpyAsync, (Address to, Address from, size_t size, int, Stream *stream), copy(on(stream), to, from, size, false))
HIP(hipMemset, (Address to, int value, size_t count), fill(on(nullptr), to, value, 1, count))

#define HIP_COPY(name)                                                                          \
    HIP(name, (Address to, Address from, size_t size), copy(on(nullptr), to, from, size, true)) \
    HIP(name##Async, (Address to, Address from, size_t size, Stream *stream), copy(on(stream), to, from, size, false))
HIP_COPY(hipMemcpyHtoD) HIP_COPY(hipMemcpyDtoH) HIP_COPY(hipMemcpyDtoD)

#define HIP_FILL(name, width) \
    HIP(name, (Address to, unsigned value, size_t count, Stream *stream), fill(on(stream), to, value, width, count))
HIP_FILL(hipMemsetAsync, 1) HIP_FILL(hipMemsetD8Async, 1) HIP_FILL(hipMemsetD16Async, 2) HIP_FILL(hipMemsetD32Async, 4)

// Kernels
HIP(hipModuleLoadData, (Module **out, const Elf64_Ehdr *image), *out = load_code_object(image))
HIP(hipModuleLoadDataEx, (Module **out, const Elf64_Ehdr *image), *out = load_code_object(image))
HIP(hipModuleUnload, (Module *module), unload(*module))
HIP(hipModuleGetFunction, (Function **out, Module *module, const char *name), *out = find(*module, name))
HIP(hipFuncGetAttribute, (int *out), *out = 0)
HIP(hipFuncSetAttribute, ())
HIP(hipModuleLaunchKernel,
    (Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,
     Stream *stream, void **parameters),
    launch(on(stream), {function, {gx, gy, gz}, {bx, by, bz}, shared}, parameters))

// IREE wants these to exist, and does not call them.
#define ABSENT(name) HIP(name, (), refuse(NOT_SUPPORTED, #name " is not written"))
ABSENT(hipDeviceEnablePeerAccess) ABSENT(hipEventElapsedTime) ABSENT(hipLaunchKernel) ABSENT(hipModuleGetGlobal)
ABSENT(hipGraphAddEmptyNode) ABSENT(hipGraphAddEventRecordNode) ABSENT(hipGraphAddKernelNode)
ABSENT(hipGraphAddMemsetNode) ABSENT(hipGraphCreate) ABSENT(hipGraphDestroy) ABSENT(hipGraphExecDestroy)
ABSENT(hipGraphInstantiate)

}  // namespace hip
