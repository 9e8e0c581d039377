# make: train a closure through the adjoint of a Fortran solver.
PYTHON ?= python3
FC = gfortran
FFLAGS ?= -O2
NATIVE = build/closure/native

run: build/solver
	$<

$(NATIVE)/libclosure.a: model.py
	$(PYTHON) model.py build/closure

build/solver: solver.f90 $(NATIVE)/libclosure.a
	$(FC) $(FFLAGS) -Jbuild $(NATIVE)/closure.f90 $^ -o $@

.PHONY: run
