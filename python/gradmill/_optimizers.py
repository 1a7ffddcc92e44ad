"""Describes the update rules that the servers run. docs/optimizers.md has the formulas.

These classes hold only settings. They do no arithmetic and keep no optimizer state.
"""

import json
from collections.abc import Callable
from enum import Enum
from typing import Any, ClassVar, Literal, TypedDict, Unpack

from . import _native
from ._errors import InvalidError

# A number, or a function of the key's round, counted from 0.
Schedule = float | Callable[[int], float]

# Arguments of torch.optim that only select an implementation, and so are ignored.
_IRRELEVANT = {"foreach", "fused", "capturable"}
# Arguments of torch.optim that are refused unless they are off.
_UNSUPPORTED = {"differentiable"}


class Common(TypedDict, total=False):
    """The settings that every rule takes."""

    convention: Literal["torch", "mxnet", "singa"]
    weight_decay: float
    l1: float
    rescale_grad: float
    clip_value: float | None
    clip_norm: float | None
    lr_mult: float
    wd_mult: float
    maximize: bool


class Optimizer:
    """The base class of the update rules, whose settings have the names of `torch.optim`.

    Every rule also takes `convention` (whose formulas and defaults to follow: "torch", "mxnet" or
    "singa"), `weight_decay`, `l1`, `rescale_grad`, `clip_value`, `clip_norm` (one norm over the
    keys that it is set on), `lr_mult`, `wd_mult` and `maximize`. `lr` and `momentum` may be
    functions of the round, counted from 0. None stands for the convention's default.
    """

    # The rule's name in the native module.
    _name: ClassVar[str]
    # The default learning rates of PyTorch and of MXNet.
    _default_lr: ClassVar[tuple[float, float]]

    def __init__(self, lr: Schedule | None, **settings: Any) -> None:
        if not hasattr(self, "_name"):
            raise InvalidError(
                "Optimizer is only a base class; use a rule, such as gradmill.Adam()"
            )
        for name in _UNSUPPORTED:
            if settings.get(name):
                raise InvalidError(f"the servers' {type(self).__name__} has no {name}")
        if lr is None:
            lr = self._default_lr[settings.get("convention") == "mxnet"]
        ignored = _IRRELEVANT | _UNSUPPORTED
        given = {
            name: value
            for name, value in settings.items()
            if value is not None and name not in ignored
        }
        self._settings = {"lr": lr, **given}
        # `lr` and `momentum` may be functions, so they are passed separately from the JSON, whose
        # `lr` is only a placeholder.
        fixed = {name: _plain(name, value) for name, value in given.items() if name != "momentum"}
        text = json.dumps({**fixed, "name": self._name, "lr": 0})
        self._native = _native.Optimizer(text, lr, given.get("momentum"))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        return f"{type(self).__name__}({settings})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(type(self))

    def __reduce__(self) -> tuple[Callable[..., "Optimizer"], tuple[Any, ...]]:
        return _rebuild, (type(self), self._settings)


class Default(Enum):
    """The default of an `optimizer=` argument. None cannot be that, as it means no optimizer."""

    OPTIMIZER = "the store's optimizer"


def native_of(optimizer: object) -> _native.Optimizer:
    """Returns the native form of an optimizer, or raises if it is not one of gradmill's."""
    if not isinstance(optimizer, Optimizer):
        raise InvalidError(
            f"expected one of gradmill's optimizers, such as gradmill.Adam(), not {optimizer!r}; "
            "for one of PyTorch's, use gradmill.torch.DistributedOptimizer"
        )
    return optimizer._native


def native_choice(optimizer: Optimizer | Default | None) -> list[_native.Optimizer | None]:
    """Encodes an `optimizer=` argument for the native module.

    An empty list selects the store's optimizer, `[None]` no optimizer, and `[x]` the optimizer x.
    """
    if optimizer is Default.OPTIMIZER:
        return []
    return [None if optimizer is None else native_of(optimizer)]


def _rebuild(rule: Callable[..., Optimizer], settings: dict[str, Any]) -> Optimizer:
    return rule(**settings)


def _plain(name: str, value: Any) -> object:
    """Converts the value of a setting to a type that JSON can hold."""
    if name in ("centered", "nesterov", "amsgrad", "maximize"):
        return bool(value)
    try:
        if name == "convention":
            plain = value
        elif name == "betas":
            plain = [float(x) for x in value]
        else:
            plain = float(value)
        json.dumps(plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"{name} cannot be {value!r}") from error
    return plain


class SGD(Optimizer):
    """Stochastic gradient descent, with or without momentum."""

    _name, _default_lr = "sgd", (1e-3, 1e-2)

    def __init__(
        self,
        lr: Schedule | None = None,
        momentum: Schedule | None = None,
        dampening: float | None = None,
        *,
        nesterov: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            lr, momentum=momentum, dampening=dampening, nesterov=nesterov or None, **common
        )


class Nesterov(Optimizer):
    """SGD with Nesterov's momentum, by default 0.9."""

    _name, _default_lr = "nesterov", (1e-3, 1e-2)

    def __init__(
        self, lr: Schedule | None = None, momentum: Schedule | None = None, **common: Unpack[Common]
    ) -> None:
        super().__init__(lr, momentum=momentum, **common)


class AdaGrad(Optimizer):
    """Divides each step by the root of the sum of all squared gradients so far."""

    _name, _default_lr = "adagrad", (1e-2, 1e-2)

    def __init__(
        self,
        lr: Schedule | None = None,
        lr_decay: float | None = None,
        *,
        initial_accumulator_value: float | None = None,
        eps: float | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            lr,
            lr_decay=lr_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            **common,
        )


class RowWiseAdaGrad(Optimizer):
    """AdaGrad for tables, with only one number of state for each row.

    That number accumulates the mean of the squares of the row's gradient.
    """

    _name, _default_lr = "rowwiseadagrad", (1e-2, 1e-2)

    def __init__(
        self, lr: Schedule | None = None, *, eps: float | None = None, **common: Unpack[Common]
    ) -> None:
        super().__init__(lr, eps=eps, **common)


class RMSProp(Optimizer):
    """RMSProp. `clip_weights` limits each weight after the update."""

    _name, _default_lr = "rmsprop", (1e-2, 1e-3)

    def __init__(
        self,
        lr: Schedule | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        *,
        momentum: Schedule | None = None,
        centered: bool | None = None,
        clip_weights: float | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            lr,
            alpha=alpha,
            eps=eps,
            momentum=momentum,
            centered=centered,
            clip_weights=clip_weights,
            **common,
        )


class Adam(Optimizer):
    """Steps by the gradient's running mean, divided by the root of its running mean square."""

    _name, _default_lr = "adam", (1e-3, 1e-3)

    def __init__(
        self,
        lr: Schedule | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        *,
        amsgrad: bool | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(lr, betas=betas, eps=eps, amsgrad=amsgrad, **common)


class AdamW(Adam):
    """Adam with decoupled weight decay, by default 0.01."""

    _name = "adamw"


class Ftrl(Optimizer):
    """Follow the regularized leader. Its `l1` is the threshold below which a weight is zero."""

    _name, _default_lr = "ftrl", (0.1, 0.1)

    def __init__(
        self, lr: Schedule | None = None, *, beta: float | None = None, **common: Unpack[Common]
    ) -> None:
        super().__init__(lr, beta=beta, **common)
