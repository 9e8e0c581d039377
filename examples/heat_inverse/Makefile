# make: recover a diffusivity from inside a C solver.
PYTHON ?= python3
CFLAGS ?= -O2
NATIVE = build/heat/native

run: build/solver
	$<

$(NATIVE)/libheat.a: model.py
	$(PYTHON) model.py build/heat

build/solver: solver.c $(NATIVE)/libheat.a
	$(CC) $(CFLAGS) -I$(NATIVE) $^ -lm -o $@

.PHONY: run
