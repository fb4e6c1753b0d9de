"""Six fully connected layers, 8,000 wide, trained with Adam. The argument is the batch."""

import sys

import torch

layers = [part for _ in range(6) for part in (torch.nn.Linear(8000, 8000), torch.nn.ReLU())]
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(int(sys.argv[1]), 8000, device="cuda")).square().mean().backward()
    optimizer.step()
