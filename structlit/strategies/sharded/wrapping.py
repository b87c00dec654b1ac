"""Putting `fully_shard` on the user's module, and taking it off again."""

from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Optimizer

from structlit.distributed import World
from structlit.distributed.dtensor import is_distributed, whole
from structlit.errors import ConfigurationError
from structlit.optim.fusing import set_fused
from structlit.strategies.materialise import materialise
from structlit.strategies.sharded.initialise import WholeWeights

_KEY = "_structlit_wrapping"


class Root(nn.Module):
    """The outermost unit. It is not the user's module, so that a step may call `self(x)` like any submodule."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module


class Wrapping:
    """It outlives the call, because a module too large for one rank cannot be made whole at the end."""

    def __init__(self, module: nn.Module, world: World) -> None:
        self._module, self._world = module, world
        self._originals: dict[tuple[nn.Module, str], nn.Parameter] = {}
        """The user's own Parameter objects, emptied while shards stand in their places."""
        for earlier in _wrappings(module):
            self._originals |= earlier._originals
        self._check()
        for earlier in _wrappings(module):
            earlier.take_off()
        # Lists, because a metric object's hash changes with its state.
        self._before = [(part, type(part), _fittings(part)) for part in module.modules()]
        self._added: list[tuple[nn.Module, type, set[tuple[str, int | None]]]] = []
        self._groups: list[Any] = []

    def _check(self) -> None:
        for path, part in self._module.named_modules(prefix="self"):
            for name, parameter in _own_parameters(part):
                if is_distributed(parameter) and (part, name) not in self._originals:
                    problem = "is distributed already. Leave the sharding to the strategy, and steer it with wrap="
                elif parameter.ndim == 0:
                    problem = "has no dimension for FSDP to split. Give it the shape (1,)"
                elif getattr(part, "sparse", False) is True:
                    problem = 'has sparse gradients, which FSDP cannot split. Use sparse=False, or strategy="zero"'
                else:
                    continue
                raise ConfigurationError(f"{path}.{name} {problem}.")

    def apply(self, units: list[nn.Module], mesh: Any, dtype: torch.dtype | None, reshard: bool) -> Root:
        """Shard each unit as soon as it has weights, so that only one at a time is whole on the device."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        world, chosen, root = self._world, set(units), Root(self._module)
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype and torch.float32)
        filled: set[int] = set()

        def shard(unit: Any, reshard: bool) -> None:
            places = [(p, n, w) for p in unit.modules() for n, w in _own_parameters(p) if not is_distributed(w)]
            weights = list(dict.fromkeys(weight for _, _, weight in places))
            for weight in weights:
                weight.data, weight.grad = weight.data.contiguous(), None
            world.broadcast_tensors(weights, "initial weights")
            fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
            self._groups += filter(None, [unit._get_fsdp_state()._fsdp_param_group])
            for part, name, weight in places:
                self._originals[part, name] = weight
                vars(part._parameters[name]).update(vars(weight))  # Marks such as `_no_weight_decay`.
                weight.data = weight.data.new_empty(0)

        def done(part: nn.Module) -> None:
            self._restore(part, filled, world.device)
            if any(is_distributed(parameter) for parameter in part.parameters()):
                part._apply(lambda tensor: tensor.to(world.device), recurse=False)
            else:
                part.to(world.device)
            if part in chosen:
                shard(part, reshard)

        materialise(self._module, world.device, done, WholeWeights)
        world.broadcast_tensors(list(self._module.buffers()), "initial buffers")
        shard(root, reshard=False)
        return root

    def seal(self) -> None:
        """Note what has been added to the module since this object was made, for `take_off`."""
        for part, kind, before in self._before:
            if any(True for _ in part.parameters()):
                vars(part)[_KEY] = self
            self._added.append((part, kind, _fittings(part) - before))

    def take_off(self) -> None:
        """Leave ordinary modules, whose parameters are still shards."""
        from torch.distributed._composable_state import _module_state_mapping

        for group in self._groups:
            group._to_sharded()
        for part, kind, added in self._added:
            for name, hook in added:
                if hook is None:
                    vars(part).pop(name, None)
                else:
                    vars(part).get(name, {}).pop(hook, None)
            part.__class__ = kind
            _module_state_mapping.pop(part, None)

    def _restore(self, part: nn.Module, filled: set[int], device: torch.device | str | None) -> None:
        """Give a part its own parameters back: whole on the device, or empty without one."""
        for name, parameter in _own_parameters(part):
            if is_distributed(parameter):
                original = part._parameters[name] = self._originals[part, name]
                if id(original) not in filled:
                    filled.add(id(original))
                    with self._world.collective("whole weights"):
                        data = whole(parameter)
                    if device is not None:
                        original.data, original.requires_grad = data.to(device), parameter.requires_grad

    def hand_back(self, keep: bool) -> None:
        """Every rank must call it. Those that `keep` get a plain module with whole weights on the CPU."""
        self.take_off()
        filled: set[int] = set()
        for part, _, _ in self._added:
            self._restore(part, filled, "cpu" if keep else None)

    def point_at_shards(self, optimizer: Optimizer) -> None:
        """A list of parameters that was made before the call holds the originals, which no step would train."""
        shards = {id(original): part._parameters.get(name) for (part, name), original in self._originals.items()}
        if any(id(parameter) in shards for parameter in optimizer.state):
            raise ConfigurationError(
                f"{type(optimizer).__name__} has state for parameters from before FSDP sharded them. Build it in "
                "configure_optimizers, from self.parameters()."
            )
        for group in optimizer.param_groups:
            group["params"][:] = [shards.get(id(parameter), parameter) for parameter in group["params"]]
            if not all(map(is_distributed, group["params"])):
                raise ConfigurationError(
                    "The optimizer holds a tensor that was no parameter of the module when FSDP sharded it, so its "
                    "gradient would not be averaged. Make it one, in __init__ or configure_model."
                )
        if type(optimizer) is SGD and optimizer.param_groups[0].get("fused"):
            set_fused(optimizer, False)  # It was chosen for the originals, and has no form for shards.


def make_whole(module: nn.Module) -> None:
    """For a module that an earlier call of this job has left sharded. Every rank must call it."""
    for wrapping in _wrappings(module):
        wrapping.hand_back(keep=True)


def _wrappings(module: nn.Module) -> list[Wrapping]:
    return list(dict.fromkeys(vars(part)[_KEY] for part in module.modules() if _KEY in vars(part)))


def _own_parameters(part: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return iter([(name, parameter) for name, parameter in part._parameters.items() if parameter is not None])


def _fittings(part: nn.Module) -> set[tuple[str, int | None]]:
    """A module's hooks, and the attributes that sharding may add. torch has no way to undo `fully_shard`."""
    hooks = {
        (name, key) for name, item in vars(part).items() if "_hooks" in name and isinstance(item, dict) for key in item
    }
    return hooks | {(name, None) for name in vars(part) if name == _KEY or "fsdp" in name or "composable" in name}


def device_mesh(device: torch.device, size: int, shards: int) -> Any:
    return _mesh(dist.group.WORLD, device.type, size, shards)


@cache
def _mesh(job: Any, device_type: str, size: int, shards: int) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    if shards == size:
        return DeviceMesh.from_group(job, device_type, mesh_dim_names=("shard",))
    ranks = torch.arange(size, device="cpu").view(-1, shards)
    # Not init_device_mesh, which splits the job's group if that is bound to a device. Only some backends can.
    # As for the job's own groups, the watchdog decides what a hang is.
    groups = [dist.new_subgroups_by_enumeration(axis.tolist(), timedelta(days=7))[0] for axis in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replicate", "shard"))
