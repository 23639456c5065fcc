"""ONNX in. Opsets and file formats end here."""
