"""Muon's iteration in fp64, on the singular values themselves, and matrices to try it on."""

import torch

# Each maps a singular value's place, from 0 up to 1, and its number to its size.
SPECTRA = {
    "flat": lambda place, _: torch.ones_like(place),
    "power law": lambda _, number: 1 / number,
    "six decades": lambda place, _: 1e-6**place,
    "rank 4": lambda _, number: (number <= 4).double(),
}


def with_spectrum(shape, name, device="cpu"):
    count, generator = min(shape), torch.Generator(device).manual_seed(0)
    number = torch.arange(1, count + 1, dtype=torch.float64, device=device)
    left, right = (
        torch.linalg.qr(torch.randn(size, count, generator=generator, device=device).double())[0]
        for size in shape
    )
    return (left * SPECTRA[name]((number - 1) / count, number)) @ right.T


def exactly(matrices):
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values[:, None]) @ right * 0.2 * max(matrices.shape[1:]) ** 0.5
