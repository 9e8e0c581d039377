# make: train inside an MPI program, on one rank and on two. make gpus: on two ranks with a GPU each.
PYTHON ?= python3
FC = mpifort
FFLAGS ?= -O2
OPENACC ?= -fopenacc -foffload=nvptx-none -foffload-options="-lgfortran -lm -misa=sm_80" -fcf-protection=none
MPIRUN ?= mpirun
NATIVE = build/flux/native

run: build/simulation
	$(MPIRUN) -n 1 $< build/one_rank.safetensors
	$(MPIRUN) -n 2 $< build/two_ranks.safetensors

gpus: build/simulation_gpu
	$(MPIRUN) -n 2 $< build/two_gpus.safetensors

$(NATIVE)/libflux.a: model.py
	$(PYTHON) model.py build/flux

build/simulation: simulation.f90 $(NATIVE)/libflux.a
	$(FC) $(FFLAGS) -Jbuild $(NATIVE)/flux.f90 $^ -ldl -o $@

build/simulation_gpu: simulation_gpu.f90 $(NATIVE)/libflux.a
	$(FC) $(FFLAGS) $(OPENACC) -Jbuild $(NATIVE)/flux.f90 $^ -ldl -o $@

.PHONY: run gpus
