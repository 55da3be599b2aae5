"""Every private torch call, and every difference between torch's versions."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, _GeneratorContextManager, contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tensor = TypeVar("_Tensor", bound=Tensor)
_Args = ParamSpec("_Args")

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
LOCAL_TENSOR, SPEC = "_local_tensor", "_spec"
WRAP_SYMBOL = "_Z16THPVariable_WrapRKN2at10TensorBaseE"  # gives a tensor's Python object, or None
_SAVED_HOOKS_OFFSET = 56  # of SavedVariable::hooks_, in the releases that have no `unpack_hook`


@functools.cache
def torch_library() -> ctypes.CDLL | None:
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        try:
            return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))
        except OSError:
            continue
    return None


def bindings_library() -> ctypes.CDLL:
    """Returns the library of torch's Python bindings."""
    return ctypes.CDLL(torch._C.__file__)


def opaque_to_compile(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def is_inside_compile() -> bool:
    """Tells whether torch.compile is tracing the caller, or would trace what it calls."""
    return torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def skipped_by_compile(function: _Function) -> _Function:
    """torch.compile leaves it to Python, but still compiles what it calls."""
    return torch._disable_dynamo(function, recursive=False)  # type: ignore[return-value]


def opaque_context(function: Callable[_Args, Iterator[None]]) -> Callable[_Args, AbstractContextManager[None]]:
    """Like `contextmanager`, with a way in and a way out that are opaque to the compiler."""

    @opaque_to_compile
    @functools.wraps(function)
    def make(*args: _Args.args, **kwargs: _Args.kwargs) -> AbstractContextManager[None]:
        return _OpaqueContext(function, args, kwargs)  # type: ignore[arg-type]

    return make


class _OpaqueContext(_GeneratorContextManager[None]):
    __enter__ = opaque_to_compile(_GeneratorContextManager.__enter__)
    __exit__ = opaque_to_compile(_GeneratorContextManager.__exit__)


def tensor_without_memory(cls: type[_Tensor], shape: Any, strides: Any, dtype: torch.dtype, device: Any) -> _Tensor:
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device, storage_size=0)  # type: ignore[return-value]


def leaves(nested: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(nested)


def raw_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def raw_stream_of(tensor: Tensor) -> int:
    """Returns the current stream of its GPU, or 0 if it is on none."""
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def current_gpu() -> int:
    """Does `torch.cuda.current_device`, for a process that has already used a GPU."""
    return torch._C._cuda_getDevice()


def implementation_address(tensor_or_storage: Any) -> int:
    return tensor_or_storage._cdata


def lazy_clone(tensor: Tensor) -> Tensor:
    return tensor._lazy_clone()


def dispatch_keys(tensor: Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def _key_bits(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name)).raw_repr()  # type: ignore[arg-type]
    return bits


PLAIN_KEYS = _key_bits(
    "ADInplaceOrView", "CPU", "CUDA", "MPS", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "AutocastMPS"
)
_LAZY_SIGN_KEYS = _key_bits("Negative", "Conjugate")
_PYTHON_KEY = _key_bits("Python")


def is_plain(tensor: Tensor) -> bool:
    """Whether the values are simply what is in memory: not sparse, lazily negated, or a subclass that dispatches."""
    return not dispatch_keys(tensor) & ~PLAIN_KEYS


def has_memory(tensor: Tensor) -> bool:
    """Tells whether copying it gives a plain tensor."""
    return not dispatch_keys(tensor) & ~(PLAIN_KEYS | _LAZY_SIGN_KEYS)


def dispatches_in_python(tensor: Tensor) -> bool:
    return bool(dispatch_keys(tensor) & _PYTHON_KEY)


def has_float64(device: torch.device) -> bool:
    """Tells whether the device is sure to have float64."""
    return device.type in ("cpu", "cuda")


def is_sharded_by_fsdp1(weight: Tensor) -> bool | None:
    """Tells that, or gives None if FSDP1 does not manage it. A whole vector cannot be told from a shard."""
    if getattr(weight, "_is_flat_param", False):
        return bool(weight.numel() != getattr(weight, "_unpadded_unsharded_size").numel())  # noqa: B009
    return weight.dim() == 1 if getattr(weight, "_fsdp_flattened", False) else None


def dtensor_type() -> Any:
    """Returns DTensor, or None until someone has imported it, which takes a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(tensor: object) -> bool:
    return dtensor_type() in (type(tensor), type(tensor).__base__)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    if type(tensor) in PLAIN_TYPES or not is_dtensor(tensor):
        return tensor
    shard = getattr(tensor, LOCAL_TENSOR)
    return shard.wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard


def sharding_specs(tensors: Sequence[Tensor]) -> list[Any]:
    """Returns objects that are cheap to read, and equal for as long as the tensors are sharded alike."""
    dtensor = dtensor_type()
    return [getattr(tensor, SPEC) if type(tensor) is dtensor else None for tensor in tensors]


def whole(value: Any) -> Any:
    """Returns a DTensor gathered from its ranks, which must all call this, or the value itself."""
    if not is_dtensor(value):
        return value
    mesh = value.device_mesh
    if (shard := local(value)).device.type != mesh.device_type and type(value) is dtensor_type():  # it is offloaded
        value = make_dtensor(shard.to(mesh.device_type), mesh, value.placements, value.shape, value.stride())
    return value.full_tensor()


def dcp_asks_with(option: str) -> bool:
    """Tells whether the caller is torch.distributed.checkpoint's getter, with this of its `StateDictOptions` on."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict":
        frame = frame.f_back
    return frame is not None and bool(getattr(frame.f_locals.get("info"), option, False))


def make_dtensor(shard: Tensor, mesh: Any, placements: Any, shape: Any, strides: Any, subclass: Any = None) -> Tensor:
    """Wraps a shard where it is. `DTensor.from_local` would move an offloaded one to the mesh's device."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, placements, tensor_meta=TensorMeta(torch.Size(shape), strides, shard.dtype))
    # A DTensor takes its shard's storage offset, and cannot be pickled unless that is 0.
    dtensor = (subclass or dtensor_type())(
        shard.new_empty(0) if shard.storage_offset() else shard, spec, requires_grad=False
    )
    replace_local(dtensor, shard)
    return dtensor


def mesh_without_groups(mesh_class: Any, device_type: str, ranks: list[int]) -> Any:
    return mesh_class(device_type, ranks, _init_backend=False)


def box_at(shape: tuple[int, ...], mesh: Any, placements: Any, coordinate: list[int]) -> tuple[Any, Any]:
    """Returns the shape of the shard at a coordinate of the mesh, and where it starts."""
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

    return _compute_local_shape_and_global_offset(shape, mesh.shape, coordinate, placements)


def fsdp_modules_of(params: list[Tensor]) -> list[Any]:
    """Finds the FSDP2 modules that shard these parameters, in torch's registry: they are not linked."""
    if not (wanted := set(map(id, filter(is_dtensor, params)))):
        return []
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    def holds_one(module: Any) -> bool:
        return any(id(each.sharded_param) in wanted for each in _fsdp_params(module))

    return [module for module in list(_module_state_mapping) if isinstance(module, FSDPModule) and holds_one(module)]


def reshard(modules: Iterable[Any]) -> None:
    """Frees the gathered weights that FSDP2 may hold after a forward pass, and would go on using."""
    for module in modules:
        if hasattr(module, "reshard") and hasattr(module, "unshard"):
            module.reshard()


def _fsdp_params(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [each for group in groups if group for each in group.fsdp_params]


def reset_fsdp(modules: list[Any]) -> bool:
    """Resets FSDP2 after an exception in backward, and returns whether it could. torch 2.11 cannot."""
    if not all(hasattr(module, "reset_iter_state") for module in modules):
        return False
    states = {id(state): state for module in modules for state in module._get_fsdp_state()._state_ctx.all_states}
    for state in states.values():
        if state._is_root:
            state._modules[0].reset_iter_state()
    for each in [each for module in modules for each in _fsdp_params(module)]:
        each.unsharded_accumulated_grad = None
        if (unsharded := getattr(each, "_unsharded_param", None)) is not None:
            unsharded.grad = None
    return True


def sharded_dim(placement: Any) -> int | None:
    """Returns the dimension that it cuts. `is_shard()` is false for FSDP2's strided shards."""
    return getattr(placement, "dim", None)


def moved_to_dim(placement: Any, dim: int | None) -> Any:
    """Returns the same cut along another dimension, or none."""
    from torch.distributed.tensor import Replicate

    if dim is None:
        return Replicate()
    strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(dim, **strided)


def listed_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the indices and the values of a COO tensor that need not be coalesced."""
    return sparse._indices(), sparse._values()


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def norm_of_each(alike: list[Tensor], order: float = 2) -> Tensor:
    least = torch.float64 if alike[0].is_cpu else torch.float32  # a CPU's float32 sum of many comes out too low
    return torch.stack(torch._foreach_norm(alike, order, dtype=torch.promote_types(alike[0].dtype, least)))


def all_gather_flat(output: Tensor, part: Tensor, group: Any) -> None:
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, part, group=group)


def reduce_scatter_flat(output: Tensor, whole: Tensor, group: Any) -> Any:
    """Starts the collective and returns its handle."""
    start = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return start(output, whole, group=group, async_op=True)


def reattach_hooks(param: Tensor) -> None:
    """Connects its gradient hooks to autograd again, which `torch.utils.swap_tensors` undoes."""
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks


def through_gradient_hooks(param: Tensor, grad: Tensor) -> Tensor:
    """Runs the hooks from `register_hook`, each of which may replace the gradient."""
    for hook in list((param._backward_hooks or {}).values()):
        if (replaced := hook(grad)) is not None:
            grad = replaced
    return grad


def run_post_accumulate_hooks(param: Tensor) -> None:
    for hook in list((param._post_accumulate_grad_hooks or {}).values()):
        hook(param)


def follow_grad_dtype(target: Any, source: Any) -> None:
    if getattr(target, "grad_dtype", None) != getattr(source, "grad_dtype", None):
        target.grad_dtype = source.grad_dtype


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    return [(name, param) for name, param in module._parameters.items() if param is not None]


def own_parameter(module: torch.nn.Module, name: str) -> torch.nn.Parameter | None:
    return module._parameters.get(name)


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    return torch.utils._pytree.tree_map(function, nested)


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """Returns the innermost pair that is in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def without_modes() -> AbstractContextManager[Any]:
    """Hides operations from dispatch modes. Selective checkpointing's expects the same ones when it recomputes."""
    return torch._C._DisableTorchDispatch()


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen += [each for each in args if isinstance(each, Tensor)]
        return operation(*args, **(kwargs or {}))


@contextmanager
def seen_tensors() -> Iterator[list[Tensor]]:
    """Gives the tensors that operations inside are given, after autocast. Nothing is saved for backward."""
    saving_nothing = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, torch.empty)
    with _disable_current_modes(), saving_nothing, _Watcher() as watcher:
        yield watcher.seen


def backward_id() -> int | None:
    """Identifies the backward pass that this thread is in, if it is in one."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


@contextmanager
def before_backward(callback: Callable[[Sequence[Any]], None]) -> Iterator[None]:
    """Inside, `callback` is given the losses of each outermost backward(), while their graph still has its tensors."""
    autograd: Any = torch.autograd
    run_backward, is_inside = autograd._engine_run_backward, True

    @opaque_to_compile
    def watched(losses: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if is_inside and kwargs.get("accumulate_grad") and backward_id() is None:
            callback(losses)
        return run_backward(losses, *args, **kwargs)

    try:
        autograd._engine_run_backward = watched
        yield
    finally:
        is_inside = False
        if autograd._engine_run_backward is watched:  # unless another thread has wrapped it since
            autograd._engine_run_backward = run_backward


@functools.cache
def around_backward_with_inputs(wrapper: Callable[..., Any]) -> None:
    """From now on, a backward pass that names its inputs goes through `wrapper`. No hook of autograd's sees those.

    It is given a function that runs the pass, the inputs, whether some may be unused, and whether it fills `.grad`.
    """
    autograd: Any = torch.autograd
    run_backward = autograd._engine_run_backward

    @skipped_by_compile
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 5 or not args[4]:
            return run_backward(*args, **kwargs)
        accumulates = kwargs["accumulate_grad"]

        def run(inputs: Sequence[Any], allows_unused: bool) -> Any:
            return run_backward(*args[:4], inputs, allows_unused, accumulate_grad=accumulates)

        return wrapper(run, args[4], args[5] if len(args) > 5 else kwargs["allow_unreachable"], accumulates)

    autograd._engine_run_backward = wrapped


def _has_unpack_hook(saved: Any) -> bool:
    if hasattr(saved, "unpack_hook"):
        return saved.unpack_hook is not None
    # Up to 2.10, torch tells only if we set hooks, which ends its check for edits in place. This reads the C++ object.
    variable = ctypes.c_size_t.from_address(id(saved) + object.__basicsize__).value
    return bool(ctypes.c_size_t.from_address(variable + _SAVED_HOOKS_OFFSET).value)


def constant_factor(node: Any) -> Tensor | None:
    """Returns the tensor by which an autograd node multiplies, if it is a product with one that needs no gradient."""
    if node.name() != "MulBackward0":
        return None
    (first, _), (second, _) = node.next_functions
    if first is not None and second is not None:
        return None
    name = "self" if first is None else "other"
    if _has_unpack_hook(getattr(node, f"_raw_saved_{name}")):  # which may work only once, as when it is offloaded
        return None
    return getattr(node, f"_saved_{name}")


def is_compiled_node(node: Any) -> bool:
    return bool(node.name() == "CompiledFunctionBackward")


def wait_for_fsdp_offload(param: Tensor) -> None:
    """Waits, in a hook, for FSDP2's copy of the gradient to the host. Before torch 2.13, FSDP2 does not."""
    if is_dtensor(param) and local(param).is_cpu and getattr(param, SPEC).mesh.device_type != "cpu":
        torch.accelerator.current_stream().synchronize()


def after_backward(callback: Callable[[], None]) -> None:
    """Call from a hook: runs `callback` when the outermost backward pass ends.

    Reentrant checkpointing runs passes inside that one. When one of those ends, the outer pass's next node asks again.
    """
    handles: list[Any] = []

    @opaque_to_compile
    def ask_again(_: object) -> None:
        for handle in handles:
            handle.remove()
        after_backward(callback)

    @opaque_to_compile
    def at_the_end() -> None:
        outer = torch._C._current_autograd_node()
        following = [] if outer is None else [node for node, _ in outer.next_functions if node is not None]
        handles.extend(node.register_prehook(ask_again) for node in following)
        if not following:
            callback()

    torch.autograd.Variable._execution_engine.queue_callback(at_the_end)


def gloo_group_like(group: Any) -> Any:
    """Makes a gloo group of the same ranks. torch does not know of it, so later groups' names stay in step."""
    store = dist.PrefixStore("fusestep", dist.distributed_c10d._get_process_group_store(group))
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), dist.default_pg_timeout)


def hooks(optimizer: torch.optim.Optimizer, name: str) -> list[Callable[..., Any]]:
    return list(getattr(optimizer, f"_optimizer_{name}_hooks").values())


def run_step_hooks(optimizer: torch.optim.Optimizer, when: str) -> None:
    """Runs the "pre" or "post" hooks, in torch's order, for a step that is not a call of `step`."""
    for_all = list(getattr(sys.modules["torch.optim.optimizer"], f"_global_optimizer_{when}_hooks").values())
    own = hooks(optimizer, f"step_{when}")
    for hook in for_all + own if when == "pre" else own + for_all:
        hook(optimizer, (optimizer,), {})
    optimizer._opt_called = True  # type: ignore[attr-defined]  # which schedulers look for


def share_hooks(source: torch.optim.Optimizer, target: torch.optim.Optimizer, but_not_from: str) -> None:
    """Shares the dicts themselves, so that handles still work. Hooks defined in that module are removed."""
    for method in ("step", "state_dict", "load_state_dict"):
        for name in (f"_optimizer_{method}_pre_hooks", f"_optimizer_{method}_post_hooks"):
            hooks = getattr(source, name, getattr(target, name))  # a copy of an optimizer may have none
            for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", None) == but_not_from]:
                del hooks[key]
            setattr(target, name, hooks)


def is_schedulers_wrapper(step: Any) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def satisfy_schedulers(optimizer: torch.optim.Optimizer) -> None:
    """Keeps its schedulers from warning that it does not step."""
    optimizer.step._wrapped_by_lr_sched = optimizer._opt_called = True  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    return tensor._version


add_to_each: Callable[[list[Tensor], Any], None] = torch._foreach_add_  # native, for `run_calls`


def replace_local(dtensor: Tensor, shard: Tensor | None) -> None:
    """Reuses a DTensor for another shard of the same shape, which costs a hundredth of making one."""
    setattr(dtensor, LOCAL_TENSOR, shard)


def cpu_has_fast_bf16() -> bool:
    return bool(torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported())


@contextmanager
def full_precision_products() -> Iterator[None]:
    """Keeps fp32 products from going through TF32 or bf16, whatever `set_float32_matmul_precision` was given."""
    if not hasattr(torch.backends.mkldnn, "matmul"):  # before torch 2.9
        chosen = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(chosen)
        return
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    lowered = {each: each.fp32_precision for each in settings if each.fp32_precision in ("tf32", "bf16")}
    try:
        for each in lowered:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in lowered.items():
            each.fp32_precision = precision


def gpu_flushes_fp16() -> bool:
    """Tells whether the matrix units flush fp16 subnormals to zero, as those of AMD's MI200 cards do."""
    return bool(torch.version.hip) and torch.cuda.get_device_properties().gcnArchName.startswith("gfx90a")


_patching_triton = threading.RLock()


@contextmanager
def triton_keeps_subnormals(backend: str) -> Iterator[None]:
    """Does what `enable_reflect_ftz=False` does, for a Triton that ignores it. Divisions and roots would flush them."""
    compiler: Any = sys.modules.get("triton.backends.nvidia.compiler")  # Triton imports it
    if backend != "cuda" or hasattr(compiler.CUDAOptions, "enable_reflect_ftz"):
        yield
        return
    with _patching_triton:
        flush = compiler.nvidia.set_nvvm_reflect_ftz
        try:
            compiler.nvidia.set_nvvm_reflect_ftz = lambda module: None
            yield
        finally:
            compiler.nvidia.set_nvvm_reflect_ftz = flush


def unless_unobserved(
    observed_step: Callable[..., Any], plain_step: Callable[..., Any], is_redundant: Callable[..., bool]
) -> Callable[..., Any]:
    """Skips torch's wrapper unless hooks or a profiler are in use. It costs a third of a small step."""
    hooks_for_all = sys.modules["torch.optim.optimizer"]

    @functools.wraps(plain_step)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or hooks_for_all._global_optimizer_pre_hooks
            or hooks_for_all._global_optimizer_post_hooks
            or torch.compiler.is_compiling()
            or torch.autograd._profiler_enabled()
        )
        if observed and not is_redundant(self, *args, **kwargs):
            return observed_step(self, *args, **kwargs)
        return plain_step(self, *args, **kwargs)

    return step


def is_alive(group: Any) -> bool:
    return group in dist.distributed_c10d._world.pg_map
