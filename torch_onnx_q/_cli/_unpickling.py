"""This module stands in for `pickle` in `torch.load`, and raises ImportError for a class that cannot be found."""

import pickle

load = pickle.load


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        try:
            return super().find_class(module, name)
        except AttributeError as error:
            raise ImportError(str(error)) from error
