// The devices behind both drivers. Every function here is called with `turn` held.
#pragma once
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "thread.h"

// CUDA's numbers, which HIP shares. One is thrown, and `guarded` returns it.
#define ERRORS(X)                                            \
    X(0, SUCCESS, Success)                                   \
    X(1, INVALID_VALUE, InvalidValue)                        \
    X(2, OUT_OF_MEMORY, OutOfMemory)                         \
    X(3, NOT_INITIALIZED, NotInitialized)                    \
    X(100, NO_DEVICE, NoDevice)                              \
    X(101, INVALID_DEVICE, InvalidDevice)                    \
    X(200, INVALID_IMAGE, InvalidImage)                      \
    X(201, INVALID_CONTEXT, InvalidContext)                  \
    X(209, NO_BINARY_FOR_GPU, NoBinaryForGpu)                \
    X(218, INVALID_PTX, InvalidKernelFile)                   \
    X(400, INVALID_HANDLE, InvalidHandle)                    \
    X(500, NOT_FOUND, NotFound)                              \
    X(600, NOT_READY, NotReady)                              \
    X(700, ILLEGAL_ADDRESS, IllegalAddress)                  \
    X(712, HOST_MEMORY_ALREADY_REGISTERED, HostMemoryAlreadyRegistered) \
    X(716, MISALIGNED_ADDRESS, MisalignedAddress)            \
    X(719, LAUNCH_FAILED, LaunchFailure)                     \
    X(801, NOT_SUPPORTED, NotSupported)                      \
    X(900, STREAM_CAPTURE_UNSUPPORTED, StreamCaptureUnsupported) \
    X(906, STREAM_CAPTURE_IMPLICIT, StreamCaptureImplicit)
#define X(number, name, hip) name = number,
enum Error { ERRORS(X) };
#undef X

using Address = uint64_t;
struct Device;

using Graph = std::vector<std::function<void()>>;

struct Stream {
    Device &device;
    bool blocking;  // whether it and the device's null stream wait for each other
    std::deque<std::function<void()>> work = {};
    uint64_t done = 0;
    Graph *capture = nullptr;  // which gets new work in its place
    bool destroyed = false;
};

// A place in a stream: the state of an event.
struct Mark {
    Stream *stream = nullptr;
    uint64_t position = 0;
    bool polled = false;
};

struct Device {
    int ordinal;
    Address tag;  // a high bit, set in its addresses, so that the host faults on them
    unsigned warp, most_shared;
    size_t used = 0;
    Error fault = SUCCESS;  // a kernel's, which every later call returns
    std::deque<Stream> streams = {{*this, false}};  // the first is the null stream
};

enum class Memory { device, managed, pinned, registered };

struct Allocation {
    Address start;
    size_t size;
    Memory kind;
    Device *device;
};

struct Module {
    Device &device;
    std::string file;  // its image, in the cache
    std::string image;
};

struct Function {
    Module &module;
    std::string name;
    unsigned most_dynamic_shared;
    const Signature *signature = nullptr;
    void (*run)(Thread *) = nullptr;
};

struct Launch {
    Function *function;
    uint32_t grid[3], block[3], shared;
    std::vector<uint64_t> parameters = {};
};

constexpr int DEVICES = 2;
constexpr Address TAGS = 0xfull << 56;
extern Device cuda_devices[DEVICES], hip_devices[DEVICES];
extern std::recursive_mutex turn;
extern long held;  // allocations, modules, events and primary contexts that have not been given back

// device.cpp
int visible_devices();
const char *setting(const char *name, const char *otherwise);
void record(const char *format, ...);
[[noreturn]] void refuse(Error error, const char *format, ...);
Device &usable(Device &device);

template <class Call> Error guarded(Call call) {
    std::lock_guard<std::recursive_mutex> lock(turn);
    try {
        call();
        return SUCCESS;
    } catch (Error error) {
        return error;
    }
}

// memory.cpp
size_t capacity();
Address allocate(Device &device, size_t size, Memory kind);
void pin(Device &device, Address start, size_t size);
void release(Address start);
const Allocation *allocation_at(Address address);
void release_after_wait(Address start);
void release_in_turn(Stream &stream, Address start);
void copy(Stream &stream, Address to, Address from, size_t size, bool blocking);
void fill(Stream &stream, Address to, uint32_t value, size_t width, size_t count);
void require_reachable(Device &device, const Launch &launch);
void require_intact_margins(const Launch &launch);

// streams.cpp
Stream *new_stream(Device &device, unsigned flags);
Stream &stream_of(Device &device, Stream *handle);
void queue(Stream &stream, std::function<void()> work);
Mark end_of(Stream &stream);
void reach(Mark mark);
void finish(Device &device);
void wait(Mark mark);
void wait(Device &device);
void poll(Mark &mark);
bool is_capturing(Stream &stream);
void require_no_capture(Device &device);
void replay(const Graph &graph, Stream &stream);

// modules.cpp
Module *load(Device &device, std::string image, const char *suffix);
void unload(Module &module);
void translate(Function &function);
void launch(Stream &stream, Launch launch, void **parameters);

// blocks.cpp
void run(Device &device, const Launch &launch);
