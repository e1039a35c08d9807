"""Lightning wires the name "tpu" to torch_xla."""

import functools
import importlib
import sys
from typing import Any

from torch_tpu._startup._platform import find_chips


def route_the_name(module: Any) -> None:
    connector = module._AcceleratorConnector
    initialize, choose_precision = connector.__init__, connector._check_and_init_precision
    choose_strategy, start_strategy = connector._choose_strategy, connector._init_strategy

    def ours() -> Any:
        return importlib.import_module("torch_tpu.lightning")

    def is_ours(self: Any) -> bool:
        # Importing our classes would ask for the device.
        return "torch_tpu.lightning" in sys.modules and isinstance(
            self.accelerator, ours().TPUAccelerator
        )

    @functools.wraps(initialize)
    def start(self: Any, *args: Any, accelerator: Any = "auto", **kwargs: Any) -> None:
        if accelerator == "tpu" or (accelerator == "auto" and find_chips().number):
            accelerator = ours().TPUAccelerator()
        initialize(self, *args, accelerator=accelerator, **kwargs)

    def strategy_for_the_device(self: Any) -> Any:
        is_alone = is_ours(self) and len(self._parallel_devices) * self._num_nodes_flag == 1
        return ours().SingleTPUStrategy() if is_alone else choose_strategy(self)

    def start_strategy_without_cuda(self: Any) -> None:
        start_strategy(self)
        if is_ours(self) and type(self.strategy) is module.DDPStrategy:
            self.strategy.__class__ = ours().TPUDDPStrategy

    def precision_for_the_device(self: Any) -> Any:
        if (
            is_ours(self)
            and self._precision_flag in ("16-mixed", "bf16-mixed")
            and not self._precision_plugin_flag
        ):
            return module.MixedPrecision(self._precision_flag, "tpu")
        return choose_precision(self)

    connector.__init__, connector._check_and_init_precision = start, precision_for_the_device
    connector._choose_strategy = strategy_for_the_device
    connector._init_strategy = start_strategy_without_cuda
