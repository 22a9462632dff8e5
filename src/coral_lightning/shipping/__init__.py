"""Exporting a model as an ONNX file, in fp32 or INT8."""
