"""The invertible maps between the units of a table and the coordinates of the flow.

They compute in float64, and export with only operators that ONNX runtimes have in that type. On the
CPU, eager calls run on the kernels of `fused.py`, for which the other modules are the reference.
"""
