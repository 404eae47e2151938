"""Operators that torch calls for CUDA tensors only, and so has no CPU kernel for, written with other operators."""

from functools import partial

import torch

from .kernels import launch, register

aten = torch.ops.aten


def dropout(x, p, train):
    """It takes no generator, so its CPU kernel would draw from the CPU's."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def softmax(op, x, dim, half_to_float):
    return launch(op, x.float() if half_to_float else x, dim, False)


def softmax_backward(op, gradient, output, dim, input_dtype):
    return launch(op, gradient, output, dim, gradient.dtype).to(input_dtype)


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    inputs, hiddens = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return candidate + keep * (hidden - candidate), candidate


def _biased(x, bias):
    return x if bias is None else x + bias


# The five kernels of `nn.SyncBatchNorm`. Statistics of half-precision inputs are float32.


def norm_stats(x, eps):
    variance, mean = torch.var_mean(_by_channel(x), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def norm_merge_stats(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def norm_apply(x, weight, bias, mean, inverse_std, eps):
    scale = inverse_std if weight is None else inverse_std * weight
    shift = _biased(-mean * scale, bias)
    return (x * _over(x, scale) + _over(x, shift)).to(x.dtype)


def norm_backward_sums(gradient, x, mean, inverse_std, weight, *_wanted):
    plain = _by_channel(gradient).sum(1)
    centred = _by_channel(gradient * (x - _over(x, mean))).sum(1)
    return plain, centred, centred * inverse_std, plain.clone()


def norm_backward(gradient, x, mean, inverse_std, weight, plain, centred, counts):
    scale, total = inverse_std if weight is None else inverse_std * weight, counts.sum()
    explained = _over(x, plain / total) + (x - _over(x, mean)) * _over(x, centred / total * inverse_std**2)
    return ((gradient - explained) * _over(x, scale)).to(x.dtype)


def _by_channel(x):
    return x.transpose(0, 1).flatten(1).to(torch.promote_types(x.dtype, torch.float32))


def _over(x, per_channel):
    return per_channel.view(-1, *[1] * (x.ndim - 2))


def install():
    register("aten", "native_dropout", dropout)
    for op in aten._softmax.default, aten._log_softmax.default:
        register("aten", op, partial(softmax, op))
    for op in aten._softmax_backward_data.default, aten._log_softmax_backward_data.default:
        register("aten", op, partial(softmax_backward, op))
    # Above autograd, which then differentiates their parts.
    register("aten", "_thnn_fused_lstm_cell", lstm_cell, "AutogradCUDA")
    register("aten", "_thnn_fused_gru_cell", gru_cell, "AutogradCUDA")
    register("aten", "batch_norm_stats", norm_stats)
    register("aten", "batch_norm_gather_stats_with_counts", norm_merge_stats)
    register("aten", "batch_norm_elemt", norm_apply)
    register("aten", "batch_norm_backward_reduce", norm_backward_sums)
    register("aten", "batch_norm_backward_elemt", norm_backward)
