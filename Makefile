PYTHON ?= python3
BIN = .venv/bin
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
install = $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends $(1) >/dev/null
OPENCL_WORKS = $(BIN)/python -c 'import pyopencl as cl, pyopencl.array as array; \
	queue = cl.CommandQueue(cl.create_some_context(interactive=False)); \
	assert (array.zeros(queue, 1, "f4") + 1).get() == 1'

.PHONY: demo test benchmark opencl-driver

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/tox opencl-driver
	$(BIN)/tox run-parallel --parallel-no-spinner

benchmark: .venv/benchmark
	$(BIN)/python benchmarks/run.py $(ARGS)

# A driver counts only if it can build and run a kernel. oclgrind checks the kernels for races and stray accesses.
opencl-driver: .venv/pyopencl
	@$(OPENCL_WORKS) 2>/dev/null || { \
		echo "No working OpenCL driver was found, so Debian's pocl-opencl-icd is being installed."; \
		$(call install,pocl-opencl-icd) && $(OPENCL_WORKS); } || { \
		echo "Install an OpenCL driver by hand: see docs/opencl.md."; exit 1; }
	@command -v oclgrind >/dev/null || { \
		echo "oclgrind was not found, so Debian's is being installed."; \
		$(call install,oclgrind); } || echo "The tests that need oclgrind will be skipped."

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/tox: | $(BIN)/python
	$(BIN)/pip install --quiet tox tox-uv
	touch $@

.venv/pyopencl: | $(BIN)/python
	$(BIN)/pip install --quiet pyopencl
	touch $@

.venv/demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[hub,opencl]' 'tokenizers>=1'
	touch $@

.venv/benchmark: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[hub,opencl]' onnxruntime openvino psutil tinygrad
	touch $@
