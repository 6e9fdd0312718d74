"""Finds the `Integration` for a device type."""

from importlib import import_module

from kvscrub.integration.vendor import Integration

_MODULES_BY_DEVICE_TYPE = {"npu": "kvscrub.ascend.integration.vendor"}


def integration_for(device_type: str) -> Integration:
    module = _MODULES_BY_DEVICE_TYPE.get(device_type)
    return import_module(module).INTEGRATION if module else Integration()


def all_integrations() -> list[Integration]:
    return [integration_for(device_type) for device_type in _MODULES_BY_DEVICE_TYPE]
