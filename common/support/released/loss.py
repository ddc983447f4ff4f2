from ...kernels.loss_tiles import CPU_TILE, FP16_LIFT, Matmul

__all__ = ["CPU_TILE", "FP16_LIFT", "Matmul"]
