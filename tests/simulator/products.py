"""CUDA's matrix products, where they differ from a CPU's: float32 results of half-precision operands, and TF32.

The rules are those of torch's aten/src/ATen/native/cuda/Blas.cpp and aten/src/ATen/cuda/CUDABlas.cpp. `addmm` with an
`out_dtype` is left without a kernel, since torch 2.8 refuses the float32 summand that later releases take.
"""

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def install():
    _LIBRARY.impl("mm.dtype", _mm_dtype, "CUDA")
    _LIBRARY.impl("mm.dtype_out", _mm_dtype_out, "CUDA")
    for name in ("mm.out", "addmm.out", "bmm.out", "baddbmm.out"):  # the other forms call these
        _LIBRARY.impl(name, _with_tf32(torch.library.get_kernel(f"aten::{name}", "CUDA")), "CUDA", with_keyset=True)


def _mm_dtype(left, right, out_dtype):
    return _mm_dtype_out(left, right, out_dtype, out=left.new_empty(len(left), right.shape[1], dtype=out_dtype))


def _mm_dtype_out(left, right, out_dtype, *, out):
    is_widened = out_dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if out_dtype != left.dtype and not is_widened:
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if out_dtype != out.dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    if out.shape != (len(left), right.shape[1]):  # unlike other operators, this one does not resize
        raise RuntimeError(f"out has shape {tuple(out.shape)}, but the product has {(len(left), right.shape[1])}")
    if is_widened and left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise RuntimeError(
            "input type at::Half and output type float is not supported with allowFP16AccumulationCuBLAS"
        )
    return torch.mm(left.to(out_dtype), right.to(out_dtype), out=out)


def _with_tf32(kernel):
    def product(keys, *operands, **options):
        if operands[-1].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            # cuBLAS does not say how it rounds. Cutting 13 bits off is the worse way.
            operands = *operands[:-2], *((one.view(torch.int32) & ~0x1FFF).view(one.dtype) for one in operands[-2:])
        return kernel.call_boxed(keys, *operands, **options)

    return product
