# See model.py. Everything is written under $(BUILD).
BUILD ?= build
PYTHON ?= python
FC = gfortran
FLAGS ?= -O3 -march=native
CUDA_ARCH ?= sm_80
HIP_ARCH ?= gfx90a

INLINE := $(BUILD)/reaction/inline
HEADER := $(INLINE)/reaction_inline.h

.PHONY: run cuda hip clean
run: $(BUILD)/diffuse $(BUILD)/diffuse_fortran
	$(BUILD)/diffuse
	$(BUILD)/diffuse_fortran
	$(PYTHON) diffuse.py $(BUILD)/reaction
cuda: $(BUILD)/diffuse_cuda
hip: $(BUILD)/diffuse_hip

$(HEADER): model.py
	$(PYTHON) model.py $(BUILD)/reaction

$(BUILD)/diffuse: diffuse.cpp $(HEADER)
	$(CXX) $(FLAGS) -I$(INLINE) $< -o $@

$(BUILD)/diffuse_fortran: diffuse.f90 $(HEADER)
	$(FC) $(FLAGS) -finline-limit=1000 -I$(INLINE) -J$(BUILD) $< -o $@

$(BUILD)/diffuse_cuda: diffuse.cpp $(HEADER)
	nvcc -O3 -arch=$(CUDA_ARCH) -x cu -I$(INLINE) $< -o $@

$(BUILD)/diffuse_hip: diffuse.cpp $(HEADER)
	HIP_PLATFORM=amd hipcc -O3 --offload-arch=$(HIP_ARCH) -I$(INLINE) $< -o $@

clean:
	rm -rf $(BUILD)
