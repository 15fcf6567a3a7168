"""A torch.distributed backend for pipeline parallelism.

Installing the package is enough for ``init_process_group("stagewire")``. Every ``import torch``
imports this module, so it stays empty.
"""
