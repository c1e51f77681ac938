"""An optax optimizer as a pytree, so that a grid over its settings is one batch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.data._arrays import float_type
from jaxrisk.learners._model import Model, wrapped

# Without it, the derivative of Adam's step is NaN wherever a gradient is 0. It moves the step by rounding only.
_EPS_ROOT = 1e-30
# By the name of their state: the optimizers that need more than the objective and its gradient.
_REFUSED = {
    "LookaheadState": "lookahead keeps a second set of parameters",
    "ScheduleFreeState": "schedule_free evaluates other parameters than it trains",
    "DifferentiallyPrivateAggregateState": "dpsgd needs a gradient for each row",
    "HutchinsonState": "sophia needs products with the Hessian",
    "SAMState": "sam needs a second gradient in each step",
}


def _check_made(made: object) -> None:
    if not isinstance(made, optax.GradientTransformation | optax.MultiSteps):
        raise ValueError(
            "optimizer must come from optax, as optax.adam(1e-3) does, or be a jax.tree_util.Partial that makes one, "
            f"as Partial(optax.adam, 1e-3) does, but it is {made!r}."
        )


def _itself(made: Any) -> Any:
    return made


@pytree
class Optimizer:
    make: Callable[..., Any] = static()
    arguments: Model  # Its floats are leaves.

    @staticmethod
    def of(given: Any) -> "Optimizer":
        if not isinstance(given, functools.partial):
            _check_made(given)
            return Optimizer(_itself, wrapped(((given,), {}), None))
        signature = inspect.signature(given.func)
        bound = signature.bind(*given.args, **given.keywords)
        for name, parameter in signature.parameters.items():
            if name == "eps_root" and parameter.default == 0:
                bound.arguments.setdefault(name, _EPS_ROOT)
            if type(bound.arguments.get(name)) is int and (type(parameter.default) is float or name == "learning_rate"):
                bound.arguments[name] = float(bound.arguments[name])
        arguments = jax.tree.map(
            lambda a: np.asarray(a, float_type()) if type(a) is float else a, (bound.args, bound.kwargs)
        )
        return Optimizer(given.func, wrapped(arguments, None))

    def made(self) -> optax.GradientTransformationExtraArgs:
        args, keywords = self.arguments.value
        try:
            _check_made(made := self.make(*args, **keywords))
        except jax.errors.ConcretizationTypeError as error:
            raise ValueError(
                "The optimizer reads one of its floats in Python, so that one cannot be an argument of the Partial. "
                "Write a function that takes the others and makes the optimizer, and pass a Partial of that."
            ) from error
        return optax.with_extra_args_support(
            made.gradient_transformation() if isinstance(made, optax.MultiSteps) else made
        )

    def start(self, params: Tree) -> Tree:
        def refuse(node: Any) -> bool:
            if reason := _REFUSED.get(type(node).__name__):
                raise ValueError(
                    f"optax's {reason}, so it cannot be the optimizer. Write its loop in a jaxrisk.Learner."
                )
            return False

        jax.tree.leaves(state := self.made().init(params), is_leaf=refuse)
        return state

    def step(
        self, params: Tree, state: Tree, grad: Tree, value: jax.Array, objective: Callable[[Tree], jax.Array]
    ) -> Tree:
        """The new parameters and state. Line searches, as in L-BFGS, need the objective itself."""
        updates, state = self.made().update(grad, state, params, value=value, grad=grad, value_fn=objective)
        return optax.apply_updates(params, updates), state
