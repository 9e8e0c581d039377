# make: evaluate the column RNN from Fortran, on OpenMP threads.
PYTHON ?= python3
FC = gfortran
FFLAGS ?= -O2
NATIVE = build/column_rnn/native

run: build/physics
	$<

$(NATIVE)/libcolumn_rnn.a: model.py
	$(PYTHON) model.py build/column_rnn

build/physics: physics.f90 $(NATIVE)/libcolumn_rnn.a
	$(FC) $(FFLAGS) -fopenmp -Jbuild $(NATIVE)/column_rnn.f90 $^ -o $@

.PHONY: run
