"""This driver runs TensorRT's builder in the child process. That of TensorRT for RTX needs no GPU."""

import importlib
import importlib.util
from collections.abc import Sequence

import numpy as np

_PACKAGES = ("tensorrt_rtx_bindings", "tensorrt_rtx", "tensorrt")


class Driver:
    def __init__(self) -> None:
        name = next(filter(importlib.util.find_spec, _PACKAGES), _PACKAGES[-1])
        self._library = library = importlib.import_module(name)
        self._logger = library.Logger(library.Logger.ERROR)
        self._builder = library.Builder(self._logger)
        self.version = f"for RTX {library.__version__}" if "rtx" in name else library.__version__

    def run(self, path: str, calls: Sequence[dict[str, np.ndarray]]) -> tuple[None, None]:
        """Build one engine for the sizes of all calls, and run none."""
        library, builder = self._library, self._builder
        network = builder.create_network(1 << int(library.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = library.OnnxParser(network, self._logger)
        if not parser.parse_from_file(path):
            raise RuntimeError(str(parser.get_error(0)))
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            arrays = [feeds[tensor.name] for feeds in calls]
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, *_range_of([array.flatten() for array in arrays]))
            else:
                profile.set_shape(tensor.name, *_range_of([np.array(array.shape, int) for array in arrays]))
        config.add_optimization_profile(profile)
        if builder.build_serialized_network(network, config) is None:
            raise RuntimeError("its builder fails")
        return None, None


def _range_of(vectors: Sequence[np.ndarray]) -> list[list[int]]:
    """Return the minimum, optimum and maximum for an optimization profile."""
    return [np.min(vectors, 0).tolist(), vectors[0].tolist(), np.max(vectors, 0).tolist()]
