"""A Mixture-of-Experts layer in which every token may use its own LoRA adapter."""

from ._arrays import Array, Tensors
from ._block import Options
from ._communicator import Communicator
from ._config import (
    Activation,
    ExpertsConfig,
    ExpertWeights,
    Fault,
    LayerConfig,
    LayerWeights,
    Lora,
    Quantized,
    Requests,
    RouterConfig,
    RouterWeights,
    Routing,
)
from ._errors import (
    AssumptionWarning,
    BadFileError,
    CommunicationError,
    DeviceError,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedError,
)
from ._experts import Experts
from ._extending import Backend, Call, HookCall, Problem, Runner, backend_names, register_backend
from ._inspect import inspect
from ._layer import Layer
from ._linear import Linear
from ._native import HostAdapter, best_device
from ._native import __version__ as __version__
from ._parallel import (
    DispatchCall,
    Dispatcher,
    LayerOptions,
    PendingCall,
    Rows,
    dispatcher_names,
    register_dispatcher,
    register_fused_dispatch,
)
from ._quantize import quantize
from ._transformers.api import (
    accelerate,
    accelerated_layers,
    exclusive,
    load_model,
    record_routing,
    replay_routing,
    restore,
    why_not_captured,
)

__all__ = [
    "Activation",
    "Array",
    "AssumptionWarning",
    "Backend",
    "BadFileError",
    "Call",
    "CommunicationError",
    "Communicator",
    "DeviceError",
    "DispatchCall",
    "Dispatcher",
    "Error",
    "ExpertWeights",
    "Experts",
    "ExpertsConfig",
    "Fault",
    "HookCall",
    "HostAdapter",
    "InvalidArgumentError",
    "Layer",
    "LayerConfig",
    "LayerOptions",
    "LayerWeights",
    "Linear",
    "Lora",
    "Options",
    "OutOfMemoryError",
    "PendingCall",
    "Problem",
    "Quantized",
    "Requests",
    "RouterConfig",
    "RouterWeights",
    "Routing",
    "Rows",
    "Runner",
    "Tensors",
    "UnsupportedError",
    "accelerate",
    "accelerated_layers",
    "backend_names",
    "best_device",
    "dispatcher_names",
    "exclusive",
    "inspect",
    "load_model",
    "quantize",
    "record_routing",
    "register_backend",
    "register_dispatcher",
    "register_fused_dispatch",
    "replay_routing",
    "restore",
    "why_not_captured",
]
