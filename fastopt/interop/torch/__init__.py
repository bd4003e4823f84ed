"""fastopt's optimizers as `torch.optim.Optimizer` subclasses, working on PyTorch's own memory."""

from fastopt._extras import import_extra

import_extra("torch", extra="torch", purpose="fastopt.interop.torch")

from fastopt.interop.torch.kbfgs.optimizer import KBFGS  # noqa: E402
from fastopt.interop.torch.lbfgs.optimizer import LBFGS  # noqa: E402
from fastopt.interop.torch.rules import SGD, Adagrad, Adam, AdamW, Lion, RMSprop  # noqa: E402
from fastopt.interop.torch.yellowfin import YellowFin  # noqa: E402

__all__ = ["KBFGS", "LBFGS", "SGD", "Adagrad", "Adam", "AdamW", "Lion", "RMSprop", "YellowFin"]
