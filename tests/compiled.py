"""Exports for a target, and keeps what verification said."""

import torch

import torch_onnx_q
from measuring import sqnr


def written(model, x, path, target, exact=True, **settings):
    """Gives the verification, which has passed."""
    with torch_onnx_q.options(target=target, exact=exact):
        torch_onnx_q.export(model, (x,), path, verbose=False, external_data=False, **settings)
    result = torch_onnx_q.verify(model, path, [(x,)])
    assert result.ok, str(result)
    return result


@torch.no_grad()
def agreement(run, model, x, path, **settings):
    return sqnr(model(x).float().numpy(), run(path, [x.numpy()], **settings))
