"""Stands in for threadpoolctl on a card's machine that lacks it. It finds no thread pools.

The CUDA kernels import their formulas from the CPU's, which only use it to restore OpenMP's count.
"""


class ThreadpoolController:
    lib_controllers = ()

    def select(self, **_):
        return self
