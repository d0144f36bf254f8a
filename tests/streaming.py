"""A model with state, as Silero's voice detector has it."""

import torch
from torch import Tensor, nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 16)

    def forward(self, x: Tensor, state: Tensor):
        h, c = self.cell(x, (state[0], state[1])) if len(state) else self.cell(x)
        return h, torch.stack([h, c])


class VoiceDetector(nn.Module):
    """Its state starts empty, and is reset in a branch on the batch size."""

    def __init__(self):
        super().__init__()
        self.fc, self.decoder = nn.Linear(8, 8), Decoder()
        self._state, self._context, self._last_batch = torch.zeros(0), torch.zeros(0), 0

    def forward(self, x: Tensor):
        if self._last_batch != 0 and self._last_batch != x.shape[0]:
            self._state, self._context = torch.zeros(0), torch.zeros(0)
        if not len(self._context):
            self._context = torch.zeros(x.shape[0], 2, 8)
        x = torch.cat([self._context, x], 1)
        y, self._state = self.decoder(self.fc(x).mean(1), self._state)
        self._context, self._last_batch = x[:, -2:], x.shape[0]
        return y
