# make: train inside an MPI program, on one rank and on two.
PYTHON ?= python3
FC = mpifort
FFLAGS ?= -O2
MPIRUN ?= mpirun
NATIVE = build/flux/native

run: build/simulation
	$(MPIRUN) -n 1 $< build/one_rank.safetensors
	$(MPIRUN) -n 2 $< build/two_ranks.safetensors

$(NATIVE)/libflux.a: model.py
	$(PYTHON) model.py build/flux

build/simulation: simulation.f90 $(NATIVE)/libflux.a
	$(FC) $(FFLAGS) -Jbuild $(NATIVE)/flux.f90 $^ -o $@

.PHONY: run
