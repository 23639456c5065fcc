"""From LLVM IR to running machine code: the target, the code cache and the worker threads."""
