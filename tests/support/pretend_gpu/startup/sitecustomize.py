"""Turns the pretend device on once torch is imported. `pretend_gpu.environment` selects it."""

import importlib.util
import sys


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # A search for torch is not always followed by its import.
        execute = spec.loader.exec_module

        def execute_and_pretend(module):
            execute(module)
            if "pretend_gpu" not in sys.modules:  # Else the program is about to turn it on itself.
                self.context = importlib.import_module("pretend_gpu").pretend(devices=None)
                self.context.__enter__()

        spec.loader.exec_module = execute_and_pretend
        return spec


sys.meta_path.insert(0, AfterTorch())
