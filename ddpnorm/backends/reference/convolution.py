"""A convolution on inputs of one size, as the linear map whose norm spectral norm can find."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Convolution(NamedTuple):
    input_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding: tuple[tuple[int, int], ...]  # before and after each dimension
    padding_mode: str
    output_padding: tuple[int, ...] | None  # None unless transposed

    def vector_sizes(self, weight: Tensor) -> tuple[int, int]:
        return math.prod(self.output_shape(weight)), math.prod(self._input_shape(weight))

    def output_shape(self, weight: Tensor) -> list[int]:
        sizes = []
        for i, size in enumerate(self.input_size):
            reach, padding = self._reach(weight, i), sum(self.padding[i])
            if self.output_padding is None:
                sizes.append((size + padding - reach) // self.stride[i] + 1)
            else:
                sizes.append((size - 1) * self.stride[i] + reach - padding + self.output_padding[i])
        transposed = self.output_padding is not None
        return [1, weight.shape[1] * self.groups if transposed else weight.shape[0], *sizes]

    def apply(self, weight: Tensor, v: Tensor) -> Tensor:
        input = v.reshape(self._input_shape(weight))
        if self.output_padding is not None:
            output = self._convolve(input, weight, transposed=True, extra=self.output_padding)
            return self._pad(output, sign=-1).flatten()
        return self._convolve(self._pad(input, mode=self.padding_mode), weight).flatten()

    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor:
        output, shape = u.reshape(self.output_shape(weight)), self._input_shape(weight)
        if self.output_padding is not None:
            input = self._convolve(self._pad(output), weight.conj())
            for i, size in enumerate(self.input_size):
                input = input.narrow(2 + i, 0, size)
            return input.flatten()

        # A stride leaves the last few padded inputs unread.
        unread = [
            (size + sum(self.padding[i]) - self._reach(weight, i)) % self.stride[i]
            for i, size in enumerate(self.input_size)
        ]
        padded = self._convolve(output, weight.conj(), transposed=True, extra=tuple(unread))
        if self.padding_mode == "zeros":
            return self._pad(padded, sign=-1).flatten()
        # The padding holds copies of inputs. Add each back to its original.
        count = math.prod(self.input_size)
        positions = torch.arange(count, dtype=torch.float64, device="cpu")
        origins = self._pad(positions.view(1, 1, *self.input_size), mode=self.padding_mode)
        origins = origins.flatten().to(u.device, torch.int64)
        return u.new_zeros(shape[1], count).index_add(1, origins, padded[0].flatten(1)).flatten()

    def weight_gradient(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        output, input = u.reshape(self.output_shape(weight)), v.reshape(self._input_shape(weight))
        none, transposed = (0,) * len(self.input_size), self.output_padding is not None
        if transposed:
            output = self._pad(output)
        else:
            input = self._pad(input, mode=self.padding_mode)
        geometry = self.stride, none, self.dilation, transposed, self.output_padding or none
        return torch.ops.aten.convolution_backward(
            output, input, weight, None, *geometry, self.groups, (False, True, False)
        )[1]

    def _input_shape(self, weight: Tensor) -> list[int]:
        transposed = self.output_padding is not None
        channels = weight.shape[0] if transposed else weight.shape[1] * self.groups
        return [1, channels, *self.input_size]

    def _reach(self, weight: Tensor, i: int) -> int:
        return self.dilation[i] * (weight.shape[2 + i] - 1) + 1

    def _pad(self, input: Tensor, sign: int = 1, mode: str = "zeros") -> Tensor:
        amounts = [sign * amount for pair in self.padding[::-1] for amount in pair]
        return F.pad(input, amounts, "constant" if mode == "zeros" else mode)

    def _convolve(
        self, input: Tensor, weight: Tensor, transposed: bool = False, extra: tuple[int, ...] = ()
    ) -> Tensor:
        none = (0,) * len(self.input_size)
        geometry = self.stride, none, self.dilation, transposed, extra or none
        return torch.convolution(input, weight, None, *geometry, self.groups)
