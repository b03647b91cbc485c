"""Makes Triton's interpreter fit to judge a kernel: what it runs is right, and it says so when it can't run something.

The interpreter keeps bfloat16 and fp8 values as integers, and does much of its arithmetic on those integers. Here
bfloat16 is computed in float32 and rounded, and the other operations that would give garbage are refused. A loop's
index and a float argument become tensors, as in a compiled kernel, and libdevice gets its commonest functions.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tunefleet.backends import interception
from tunefleet.backends.base import NotRunnable

_INTERPRETED = "the times of Triton's interpreter mean nothing: don't set TRITON_INTERPRET while tuning"
_ARITHMETIC = ("binary_op", "unary_op", "ternary_op", "create_fma", "create_erf", "create_rsqrt")
_IN_NUMPY_TOO = ("ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log1p", "log2", "rint", "sin", "sqrt", "tanh")
_LIBDEVICE = {name: getattr(np, name) for name in _IN_NUMPY_TOO}
_LIBDEVICE |= dict(rsqrt=lambda x: 1 / np.sqrt(x), fast_expf=np.exp, fast_logf=np.log, fast_log2f=np.log2)
_QUIET_NAN = 0x7FC0
_CAUSE_CHARACTERS = 150

Handle = interpreter.TensorHandle  # a NumPy array and its Triton dtype


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, Handle) and value.data.dtype == np.uint16 and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    """A bfloat16 is the upper half of a float32."""
    if not _is_bfloat16(value):
        return value
    return Handle(np.asarray(value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(value: Any) -> Any:
    """Rounds to the nearest bfloat16, and ties to the even one."""
    floats = np.array(value.data, np.float32)
    bits = floats.view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return Handle(np.where(np.isnan(floats), _QUIET_NAN, rounded).astype(np.uint16), tl.bfloat16)


def _refuse(what: str, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(f"it does not support {what}")


def _refuse_fp8(*dtypes: Any) -> None:
    if any(dtype.scalar.is_fp8() for dtype in dtypes):
        _refuse("fp8 arithmetic")


def _arithmetic(stock: Callable[..., Any], builder: Any, *args: Any) -> Any:
    _refuse_fp8(*(arg.dtype for arg in args if isinstance(arg, Handle)))
    result = stock(builder, *map(_widened, args))
    is_comparison = result.data.dtype == np.bool_
    return _narrowed(result) if any(map(_is_bfloat16, args)) and not is_comparison else result


def _dot(stock: Callable[..., Any], builder: Any, left: Any, right: Any, total: Any, *more: Any) -> Any:
    _refuse_fp8(left.dtype, right.dtype)
    result = stock(builder, _widened(left), _widened(right), _widened(total), *more)
    return _narrowed(result) if _is_bfloat16(total) else result


def _cast(stock: Callable[..., Any], builder: Any, value: Any, dtype: Any, *rounding: Any) -> Any:
    _refuse_fp8(value.dtype, dtype)
    if dtype.scalar == tl.bfloat16:
        return _narrowed(_widened(value))
    if _is_bfloat16(value):
        return builder.cast_impl(_widened(value), dtype)
    return stock(builder, value, dtype, *rounding)


def _atomic(stock: Callable[..., Any], builder: Any, *args: Any) -> Any:
    if any(map(_is_bfloat16, args)):
        _refuse("bfloat16 atomics")
    return stock(builder, *args)


def _reduce_or_scan(stock: Callable[..., Any], operation: Any, inputs: Any) -> Any:
    """Given one tensor, the stock method calls itself with a tuple. Each output has the dtype of its input."""
    if not isinstance(inputs, tuple):
        return stock(operation, inputs)
    _refuse_fp8(*(each.dtype for each in inputs))
    outputs = stock(operation, tuple(_converted(each, _widened) for each in inputs))
    pairs = zip(inputs, outputs, strict=False)
    return tuple(_converted(output, _narrowed) if _is_bfloat16(given.handle) else output for given, output in pairs)


def _converted(tensor: Any, convert: Callable[[Any], Any]) -> Any:
    handle = convert(tensor.handle)
    if handle is tensor.handle:
        return tensor
    return tl.tensor(handle, tl.block_type(handle.dtype, tensor.type.shape) if tensor.type.is_block() else handle.dtype)


def _elementwise(function: Callable[..., Any], tensor: Any) -> Any:
    return tl.tensor(interpreter.interpreter_builder.unary_op(tensor.handle, function), tensor.type)


def _with_tensor_index(transformer: Any, loop: ast.For) -> ast.For:
    """The interpreter gives a kernel's module its own globals, of which ``interpreter_semantic`` is one."""
    transformer.generic_visit(loop)
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func).rpartition(".")[2] == "range":
        as_tensors = ast.parse("map(interpreter_semantic.to_tensor)", mode="eval").body
        assert isinstance(as_tensors, ast.Call)
        as_tensors.args.append(loop.iter)
        for node in (as_tensors, as_tensors.func, *ast.walk(as_tensors.args[0])):
            ast.copy_location(node, loop.iter)
        loop.iter = as_tensors
    return loop


def _as_compiled(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Left as a Python number, a float would take the dtype of whatever it meets, and could overflow a float16."""
    if parameter is None or not isinstance(value, float) or "constexpr" in str(parameter.annotation):
        return value
    is_double = str(parameter.annotation).endswith(("fp64", "float64"))
    dtype = tl.float64 if is_double else tl.float32
    return tl.tensor(Handle(np.array([value], np.float64 if is_double else np.float32), dtype), dtype)


def _run(stock: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Whether a kernel is sound Triton is for the compiler to say, so any error here counts as the interpreter's."""
    assert interception.observer is not None
    interception.observer.refuse_timing(_INTERPRETED)
    parameters = inspect.signature(kernel.fn).parameters
    in_order = list(parameters.values())
    args = tuple(_as_compiled(value, in_order[at] if at < len(in_order) else None) for at, value in enumerate(args))
    defaults = {each.name: each.default for each in in_order[len(args) :] if isinstance(each.default, float)}
    kwargs = {name: _as_compiled(value, parameters.get(name)) for name, value in (defaults | kwargs).items()}
    try:
        with np.errstate(all="ignore"):
            return stock(kernel, *args, **kwargs)
    except interpreter.InterpreterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        text = str(cause).partition("\n")[0][:_CAUSE_CHARACTERS] or type(cause).__name__
        raise NotRunnable(f"Triton's interpreter can't run {kernel.fn.__name__}: {text}") from None


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    if (stock := getattr(owner, name, None)) is not None:
        setattr(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


@functools.cache
def install() -> None:
    """It must come before any library imports from libdevice."""
    from triton.language.extra import libdevice

    for name, _ in inspect.getmembers(libdevice, inspect.isfunction):
        known = _LIBDEVICE.get(name)
        stand_in = functools.partial(_elementwise, known) if known else functools.partial(_refuse, f"libdevice.{name}")
        setattr(libdevice, name, stand_in)
    interpreter.ASTTransformer.visit_For = _with_tensor_index
    builder = interpreter.InterpreterBuilder
    for name in _ARITHMETIC:
        _wrap(builder, name, _arithmetic)
    _wrap(builder, "create_dot", _dot)
    _wrap(builder, "cast_impl", _cast)
    _wrap(builder, "create_fp_to_fp", _cast)
    _wrap(builder, "create_atomic_rmw", _atomic)
    builder.get_bf16 = lambda self, value: _narrowed(self.get_fp32(value))
    builder.create_dot_scaled = functools.partial(_refuse, "dot_scaled")
    _wrap(interpreter.ReduceScanOpInterface, "apply", _reduce_or_scan)
    _wrap(interpreter.InterpretedFunction, "run", _run)
