// Prints, for each network and number of rows, the best time for a call of pinnion's library and of libtorch.
// The arguments are the numbers of rows. It fails if their results differ.
#include <ATen/Parallel.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/script.h>

#include <chrono>
#include <cstdio>
#include <cstring>

#include "convection.h"
#include "eddy_stress.h"

using Call = std::function<void()>;

static double seconds(const Call &call, long calls)
{
    auto start = std::chrono::steady_clock::now();
    for (long i = 0; i < calls; i++) call();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <class Net, class Predict>
static void race(std::string name, int (*open)(Net **), Predict predict, int (*close)(Net *), long in, long out,
                 long rows)
{
    Net *net;
    TORCH_CHECK(open(&net) == 0, name, " did not open");
    auto inputs = torch::randn({rows, in}), outputs = torch::empty({rows, out});
    float *x = inputs.data_ptr<float>(), *y = outputs.data_ptr<float>();

    // Ours, then libtorch's. Which layout of the weights is best, and whether its optimiser pays, depends on the size.
    std::vector<Call> ways{[=] { predict(net, rows, x, y); }};
    for (auto layout : {"rows", "columns"})
        for (bool optimise : {true, false})
            ways.push_back([=, module = torch::jit::load(name + "_" + layout + ".pt")]() mutable {
                torch::jit::setGraphExecutorOptimize(optimise);
                at::Tensor result = module.forward({torch::from_blob(x, {rows, in})}).toTensor().contiguous();
                std::memcpy(y, result.data_ptr<float>(), rows * out * sizeof(float));
            });

    ways[0]();
    auto expected = outputs.clone();
    std::vector<long> calls;
    for (auto &way : ways) {
        outputs.zero_();
        seconds(way, 10);  // TorchScript optimises during its first calls
        TORCH_CHECK(((outputs - expected).norm() / expected.norm()).item<float>() < 1e-5, name, ": the results differ");
        calls.push_back(1);
        while (seconds(way, calls.back()) < 0.002) calls.back() *= 2;
    }
    std::vector<double> best(ways.size(), INFINITY);
    for (int round = 0; round < 50; round++)  // in turn, so that all meet the same noise
        for (size_t i = 0; i < ways.size(); i++) best[i] = std::min(best[i], seconds(ways[i], calls[i]) / calls[i]);
    std::printf("%s %ld %e %e\n", name.c_str(), rows, best[0], *std::min_element(best.begin() + 1, best.end()));
    close(net);
}

int main(int count, char **arguments)
{
    at::set_num_threads(1);
    c10::InferenceMode inference;
    for (int i = 1; i < count; i++)
        race("eddy_stress", eddy_stress_open, eddy_stress_predict, eddy_stress_close, EDDY_STRESS_X_SIZE,
             EDDY_STRESS_Y_SIZE, std::atol(arguments[i]));
    for (int i = 1; i < count; i++)
        race("convection", convection_open, convection_predict, convection_close, CONVECTION_X_SIZE, CONVECTION_Y_SIZE,
             std::atol(arguments[i]));
}
