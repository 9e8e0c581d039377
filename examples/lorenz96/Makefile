# make: train the closure, build the Fortran solver, and compare the forecasts.
PYTHON ?= python3
FC = gfortran
FFLAGS ?= -O2
NATIVE = build/closure/native

run: build/solver
	$(PYTHON) forecast.py build

$(NATIVE)/libclosure.a: closure.py
	$(PYTHON) closure.py build

build/solver: solver.f90 $(NATIVE)/libclosure.a
	$(FC) $(FFLAGS) -Jbuild $(NATIVE)/closure.f90 $^ -o $@

.PHONY: run
