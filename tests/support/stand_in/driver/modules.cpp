// Modules and launches. A kernel is translated for the host, by `kernels/`, when it is first launched.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "device.h"

// The build defines CACHE, PYTHON and TRANSLATOR.
Module *load(Device &device, std::string image, const char *suffix) {
    std::string file = CACHE "/" + std::to_string(std::hash<std::string>()(image)) + suffix;
    if (access(file.c_str(), R_OK)) {
        std::string draft = file + "." + std::to_string(getpid());
        FILE *out = fopen(draft.c_str(), "w");
        if (!out || !fwrite(image.data(), image.size(), 1, out) || fclose(out) || rename(draft.c_str(), file.c_str()))
            refuse(INVALID_IMAGE, "cannot write %s", file.c_str());
    }
    held++;
    return new Module{device, file, std::move(image)};
}

void unload(Module &module) {
    finish(module.device);
    std::string().swap(module.image);
    held--;
}

void translate(Function &function) {
    if (function.run) return;
    const char *name = function.name.c_str(), *file = function.module.file.c_str();
    std::string path = function.module.file + "." + std::to_string(std::hash<std::string>()(name)) + ".so";
    const char *command[] = {PYTHON, "-E", TRANSLATOR, file, name, path.c_str(), nullptr};
    pid_t child;
    if (access(path.c_str(), R_OK) && !posix_spawn(&child, PYTHON, nullptr, nullptr, (char **)command, environ))
        while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
    void *library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) refuse(INVALID_PTX, "cannot translate %s of %s: %s", name, file, dlerror());
    function.signature = (Signature *)dlsym(library, "signature");
    function.run = (void (*)(Thread *))dlsym(library, "run");
}

void launch(Stream &stream, Launch launch, void **parameters) {
    Function &function = *launch.function;
    Device &device = stream.device;
    const char *name = function.name.c_str();
    if (&function.module.device != &device)
        refuse(INVALID_HANDLE, "%s was loaded on another device than its stream's", name);
    translate(function);
    const Signature &signature = *function.signature;
    auto [x, y, z] = launch.grid;
    uint64_t threads = uint64_t(launch.block[0]) * launch.block[1] * launch.block[2];
    if (!x || !y || !z || x >> 31 || y >> 16 || z >> 16 || !threads || threads > signature.most_threads)
        refuse(INVALID_VALUE, "%s cannot have %u x %u x %u blocks of %lu threads", name, x, y, z, threads);
    if (launch.shared > function.most_dynamic_shared)
        refuse(INVALID_VALUE, "%s asks for %u bytes of dynamic shared memory, and is allowed %u", name, launch.shared,
               function.most_dynamic_shared);
    if (signature.shared + launch.shared > device.most_shared)
        refuse(INVALID_VALUE, "%s needs more shared memory than the device has", name);
    if (signature.parameters && !parameters) refuse(NOT_SUPPORTED, "%s must get its parameters one by one", name);
    launch.parameters.resize(signature.parameters);
    for (unsigned i = 0; i < signature.parameters; i++) memcpy(&launch.parameters[i], parameters[i], signature.sizes[i]);
    queue(stream, [&device, launch] {
        if (device.fault) return;
        require_reachable(device, launch);
        run(device, launch);
        require_intact_margins(launch);
    });
}
