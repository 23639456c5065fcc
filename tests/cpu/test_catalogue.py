from opdock_cpu.kernels.catalogue import all_kernels

STORED_BY_TUNING = {
    "MatMul": {"Tiled", "ScaledInt16"},
    "Conv": {"Tiled", "ScaledInt16", "Winograd", "ScaledWinograd", "Depthwise"},
    "MatMulInteger": {"TiledInt8", "TiledInt16"},
    "ConvInteger": {"TiledInt8", "TiledInt16", "DepthwiseInteger"},
    "DotProductAttention": {"FlashAttention", "ScaledAttention"},
}


def test_the_names_in_tuned_files_still_exist():
    present = {(kernel.op, kernel.name) for kernel in all_kernels()}
    assert present >= {(op, name) for op, names in STORED_BY_TUNING.items() for name in names}
