import torch

from kuberl.models.attention import Layer, Packed, PrefixGroup


def output_and_gradients(window, device, dtype):
    packed = Packed(
        [PrefixGroup(9, (3, 0, 8, 2, 2), (0, 0, 0, 3, 3)), PrefixGroup(1), PrefixGroup(2, (1,))], torch.device(device)
    )
    draw = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, heads, 28, 32, generator=draw).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]
    output = packed(Layer(0.1, window, None), *inputs)
    return [each.float().cpu() for each in (output.detach(), *torch.autograd.grad(output.square().sum(), inputs))]
