"""Takes a needless detour out of every send and receive.

These operators have no autograd kernel, so torch boxes their arguments for a fallback that marks
the tensors an operator returns or declares that it writes. They have neither. The detour is about
a tenth of the time of a small message.
"""

import torch

_library = torch.library.Library("c10d", "IMPL")  # its registrations last as long as it does


def install() -> None:
    for name in "send", "recv_", "recv_any_source_":
        operator = getattr(torch.ops.c10d, name).default
        has_kernel = operator.has_kernel_for_dispatch_key(torch.DispatchKey.Autograd)
        if not has_kernel and not operator._schema.is_mutable:
            _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
