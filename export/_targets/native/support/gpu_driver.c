/* CUDA's and HIP's drivers: opening one, and being a guest on the host's thread. */

/* The same in both. */
enum { DRIVER_OUT_OF_MEMORY = 2, DRIVER_NO_DEVICE = 100, FIRST_CAPTURE_ERROR = 900, LAST_CAPTURE_ERROR = 908 };

static const char *const maker_names[] = {"cuda", "hip"};

/* One that the host has loaded comes first, since its pointers and streams mean nothing to another. None is closed. */
static void *open_library(maker who)
{
    static const char *const names[][3] = {{"libcuda.so.1"}, {"libamdhip64.so.7", "libamdhip64.so.6"}};
    void *library = NULL;
    for (const char *const *name = names[who]; *name && !library; name++)
        library = dlopen(*name, RTLD_LAZY | RTLD_NOLOAD);
    for (const char *const *name = names[who]; *name && !library; name++) library = dlopen(*name, RTLD_LAZY);
    return library;
}

static bool open_driver(driver *d, maker who)
{
    void *library = open_library(who);
    if (!library) return false;
#define FIND(name, cuda, hip, parameters) \
    if (*(who == CUDA ? cuda : hip) && !(*(void **)&d->name = dlsym(library, who == CUDA ? cuda : hip))) return false;
    DRIVER_FUNCTIONS(FIND)
    FIND(hip_error_name, "", "hipGetErrorName", )
    return true;
}

static void note_failure(queue *q, int error, const char *what)
{
    if (!error || q->status) return;
    bool of_capture = error >= FIRST_CAPTURE_ERROR && error <= LAST_CAPTURE_ERROR;
    q->status = error == DRIVER_OUT_OF_MEMORY ? MEMORY : of_capture ? CAPTURE : GPU;
    q->error = error, q->failed = what;
}

/* Call the driver, unless something has failed already. */
#define DRIVE(q, name, ...) ((q)->status ? (void)0 : note_failure(q, (q)->gpu->driver.name(__VA_ARGS__), #name))

/* HIP keeps a thread's last error for the host to ask about. It must not find one of ours. */
static int hosts_error(const gpu *g) { return g->maker == HIP ? g->driver.last_error() : 0; }

static void forget_our_errors(const gpu *g, int hosts)
{
    if (g->maker == HIP && !hosts) g->driver.clear_error();
}

/* Begin a call, by making our GPU the thread's current one. */
static void enter_gpu(queue *q)
{
    gpu *g = q->gpu;
    q->status = 0, q->started = q->capturing = false;
    q->host_error = hosts_error(g);
    if (g->maker == CUDA) DRIVE(q, push_context, g->context);
    else DRIVE(q, current_device, &q->host_device);
    if (g->maker == HIP && q->host_device != g->index) DRIVE(q, set_device, g->index);
    q->entered = !q->status;
}

/* End it, with the thread as the host had it. Returns the queue's status. */
static int leave_gpu(queue *q)
{
    gpu *g = q->gpu;
    void *ours;
    if (q->started && !q->capturing) note_failure(q, g->driver.record_event(q->event, q->stream), "record_event");
    if (q->entered && g->maker == CUDA) g->driver.pop_context(&ours);
    if (q->entered && g->maker == HIP && q->host_device != g->index) g->driver.set_device(q->host_device);
    forget_our_errors(g, q->host_error);
    return q->status;
}

static const char *error_name(const queue *q)
{
    const char *name = NULL;
    if (q->gpu->maker == CUDA) q->gpu->driver.cuda_error_name(q->error, &name);
    else name = q->gpu->driver.hip_error_name(q->error);
    return name ? name : "an error";
}

enum { ON_HOST = -1 };

/* The index of the GPU whose kernels should reach for this address, or ON_HOST. Managed memory is ours. */
static int owner_of(queue *q, const void *address)
{
    enum { DEVICE_MEMORY = 2, HIP_MANAGED = 3 };
    struct {
        int type, device;
        void *addresses[2];
        int managed, more[7];
    } found = {0}; /* HIP's hipPointerAttribute_t */
    if (q->gpu->maker == CUDA) {
        enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9 };
        const int asked[] = {MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL};
        void *const answers[] = {&found.type, &found.managed, &found.device};
        DRIVE(q, cuda_pointer, 3, asked, answers, address);
    } else if (q->gpu->driver.hip_pointer(&found, address)) {
        return ON_HOST; /* as some versions answer for memory that they do not know */
    }
    if (found.managed || found.type == HIP_MANAGED) return q->gpu->index;
    return found.type == DEVICE_MEMORY ? found.device : ON_HOST;
}
