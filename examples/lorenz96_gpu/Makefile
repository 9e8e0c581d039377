# An ensemble of Lorenz-96 forecasts that stays on the GPU, with the closure of ../lorenz96 called on device arrays.
#
#     make cuda         or hip, openacc or openmp: build one program and run it. Each prints about
#                       mean 4.006, deviation 4.345
#     make programs     build all four, which needs no GPU
PYTHON ?= python3
FC = gfortran
FFLAGS ?= -O2
CUDA_ARCH ?= sm_80
HIP_ARCH ?= gfx90a
# For nvfortran, -acc and -mp=gpu.
OFFLOAD ?= -foffload=nvptx-none -foffload-options=-misa=sm_80 -fcf-protection=none
OPENACC ?= -fopenacc $(OFFLOAD)
OPENMP ?= -fopenmp $(OFFLOAD)

PROGRAMS = cuda hip openacc openmp
NATIVE = build/closure/native
LIBRARY = $(NATIVE)/libclosure.a

$(PROGRAMS): %: build/%
	$<
programs: $(PROGRAMS:%=build/%)

$(LIBRARY):
	$(PYTHON) ../lorenz96/closure.py build
	$(PYTHON) -m pinnion.cli rebuild build/closure --target cuda:$(CUDA_ARCH),hip:$(HIP_ARCH)

build/cuda: ensemble.cu $(LIBRARY)
	nvcc -O2 -arch=$(CUDA_ARCH) -I$(NATIVE) $^ -o $@

build/hip: ensemble.hip ensemble.cu $(LIBRARY)
	HIP_PLATFORM=amd hipcc -O2 --offload-arch=$(HIP_ARCH) -I$(NATIVE) $< -L$(NATIVE) -Wl,-Bstatic -lclosure -Wl,-Bdynamic -ldl -o $@

build/openacc: ensemble_openacc.f90 $(LIBRARY)
	cd build && $(FC) $(FFLAGS) $(OPENACC) ../$(NATIVE)/closure.f90 $(^:%=../%) -ldl -o $(@F)

build/openmp: ensemble_openmp.f90 $(LIBRARY)
	cd build && $(FC) $(FFLAGS) $(OPENMP) ../$(NATIVE)/closure.f90 $(^:%=../%) -ldl -o $(@F)

.PHONY: programs $(PROGRAMS)
