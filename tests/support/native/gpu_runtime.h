// As much of CUDA's or HIP's runtime as the examples use, over the stand-in drivers, for a plain C++ compiler.
// The program's own kernels run as host functions in the stream. `kernel<<<...>>>` must be `launch(kernel, ...)`.
#include <dlfcn.h>

#include <cstdint>
#include <functional>

#include "device.h"

#define __global__
#ifdef AS_HIP
#define NAMED(name) hip##name
#define MAKER "hip"
#define LAUNCH_ON_HOST "hipLaunchHostFunc"
#else
#define NAMED(name) cuda##name
#define MAKER "cuda"
#define LAUNCH_ON_HOST "cuLaunchHostFunc"
#endif

static struct { int x; } threadIdx, blockIdx, blockDim;
static const bool started = (device_start(MAKER), true);

typedef int NAMED(Error_t);
typedef void *NAMED(Stream_t), *NAMED(Graph_t), *NAMED(GraphExec_t);
enum { NAMED(MemcpyHostToDevice), NAMED(MemcpyDeviceToHost), NAMED(StreamCaptureModeGlobal) };

inline const char *NAMED(GetErrorString)(int) { return ""; }
template <class T> int NAMED(Malloc)(T **memory, size_t bytes) { return *memory = (T *)device_new(bytes), 0; }
inline int NAMED(StreamCreate)(void **stream) { return *stream = device_stream(), 0; }
inline int NAMED(StreamBeginCapture)(void *stream, int) { return device_begin_capture(stream), 0; }
inline int NAMED(StreamEndCapture)(void *stream, void **graph) { return *graph = device_end_capture(stream), 0; }
inline int NAMED(GraphInstantiate)(void **ready, void *graph, void *, void *, int) { return *ready = graph, 0; }
inline int NAMED(GraphLaunch)(void *graph, void *stream) { return device_replay(graph, stream), 0; }

inline int NAMED(Memcpy)(void *to, const void *from, size_t bytes, int way) {
    device_wait();
    return (way == NAMED(MemcpyHostToDevice) ? device_put : device_get)(to, from, bytes), 0;
}

template <class T> T on_host(T value) { return value; }
template <class T> T *on_host(T *address) { return (T *)(uintptr_t(address) << 8 >> 8); }  // without the device's tag

template <class Kernel> auto launch(Kernel kernel, int blocks, int threads, int, void *stream) {
    return [=](auto... arguments) {
        auto work = new std::function<void()>([=] {
            blockDim.x = threads;
            for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
                for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel(on_host(arguments)...);
        });
        auto queue = (int (*)(void *, void (*)(void *), void *))dlsym(dlopen("libcuda.so.1", RTLD_LAZY), LAUNCH_ON_HOST);
        queue(stream, [](void *work) { (*(std::function<void()> *)work)(); }, work);
    };
}
