"""The kernels of synchronised batch norm, which torch has only for GPUs, with the real ones' demands."""

import torch

_OPERATORS = torch.library.Library("aten", "IMPL")


def stats(input, eps):
    if not input.numel():
        raise RuntimeError("batch_norm_stats needs an input that is not empty")
    variance, mean = torch.var_mean(_channels_last(input), 0, correction=0)
    return mean, torch.rsqrt(variance + eps)


def gather_stats(input, means, invstds, running_mean, running_var, momentum, eps, counts):
    """Like the real one, it cannot take a rank that has no rows."""
    shares = (counts / counts.sum() * (counts / counts)).to(means.dtype)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean).square())).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * counts.sum() / (counts.sum() - 1)).to(running_var.dtype), momentum)
    return mean, torch.rsqrt(variance + eps)


def normalize(input, weight, bias, mean, invstd, eps):
    _check_vectors(input, weight, mean, invstd)
    output = (_channels_last(input) - mean) * invstd * (1 if weight is None else weight)
    return _like(input, output if bias is None else output + bias)


def backward_reduce(gradient, input, mean, invstd, weight, for_input, for_weight, for_bias):
    _check_vectors(input, weight, mean, invstd)
    _check_gradient(gradient, input)
    total = _channels_last(gradient).sum(0)
    centred = (_channels_last(gradient) * (_channels_last(input) - mean)).sum(0)
    if (for_weight or for_bias) and weight is None:
        raise RuntimeError("batch_norm_backward_reduce takes the dtype of these gradients from the weight")
    to_weight = (centred * invstd).to(weight.dtype) if for_weight else None
    to_bias = total.to(weight.dtype, copy=True) if for_bias else None
    return *((total, centred) if for_input else (None, None)), to_weight, to_bias


def backward(gradient, input, mean, invstd, weight, total, centred, counts):
    _check_vectors(input, weight, mean, invstd, total, centred)
    _check_gradient(gradient, input)
    if counts.dtype != torch.int32:
        raise RuntimeError(f"expected scalar type Int but found {counts.dtype}")
    count = counts.sum()
    projection = (_channels_last(input) - mean) * invstd.square() * centred / count
    to_input = (_channels_last(gradient) - total / count - projection) * invstd
    return _like(input, to_input if weight is None else to_input * weight)


def install():
    _OPERATORS.impl("batch_norm_stats", stats, "CUDA")
    _OPERATORS.impl("batch_norm_gather_stats_with_counts", gather_stats, "CUDA")
    _OPERATORS.impl("batch_norm_elemt", normalize, "CUDA")
    _OPERATORS.impl("batch_norm_backward_reduce", backward_reduce, "CUDA")
    _OPERATORS.impl("batch_norm_backward_elemt", backward, "CUDA")


def _wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def _channels_last(tensor):
    return tensor.movedim(1, -1).reshape(-1, tensor.shape[1]).to(_wide(tensor.dtype))


def _like(input, rows):
    output = torch.empty_like(input)
    output.movedim(1, -1).copy_(rows.view(input.movedim(1, -1).shape))
    return output


def _check_vectors(input, weight, *statistics):
    if not input.numel():
        raise RuntimeError("invalid configuration argument: the input is empty")
    for vector in statistics:
        if vector.dtype != _wide(input.dtype) or vector.shape != input.shape[1:2] or not vector.is_contiguous():
            raise RuntimeError(f"statistics of {vector.dtype} and shape {vector.shape} for an input of {input.dtype}")
    if weight is not None and weight.dtype not in (input.dtype, _wide(input.dtype)):
        raise RuntimeError(f"a weight of {weight.dtype} for an input of {input.dtype}")


def _check_gradient(gradient, input):
    if gradient.dtype != input.dtype:
        raise RuntimeError(f"a gradient of {gradient.dtype} for an input of {input.dtype}")
