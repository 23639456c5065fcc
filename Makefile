PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test benchmark opencl-driver

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/tox opencl-driver
	$(BIN)/tox run-parallel --parallel-no-spinner

benchmark: .venv/benchmark
	$(BIN)/python benchmarks/run.py $(ARGS)

opencl-driver:

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/tox: | $(BIN)/python
	$(BIN)/pip install --quiet tox tox-uv
	touch $@

.venv/demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[all]' tokenizers
	touch $@

.venv/benchmark: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[hub]' onnxruntime openvino
	touch $@
