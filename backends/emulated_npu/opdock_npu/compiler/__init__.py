"""From the core's fused steps to instructions: `placement` once for a region, and the kernels for each shape."""
